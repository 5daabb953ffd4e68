//! Lists that overlap, touch, reach the ends of the address space, or are very long.

use std::net::{Ipv4Addr, Ipv6Addr};

use super::*;
use crate::ingress::frames::{Packet, Shape, Wire, Witness};

#[test]
fn overlapping_entries_are_merged_afresh_at_each_edit() {
    let (wide, inner) = ("192.0.2.0/24", "192.0.2.7/32");
    let web = guarded("web", 1).only(V4).ranges([wide, inner, inner]);
    let site = Site::start([&web], &[]);
    let edits: [(&[&str], &str); 5] = [
        (&[wide, inner], wide),
        (&[wide], wide),
        (&[inner, wide, wide], wide),
        (&[inner, inner], "192.0.2.7"),
        (&[wide, inner, inner], wide),
    ];
    for (ranges, merged) in edits {
        site.edit(&web.clone().ranges(ranges));
        site.assert_verdict("192.0.2.7", web.lb(V4), true);
        site.assert_verdict("192.0.2.8", web.lb(V4), merged == wide);
        site.assert_verdict("192.0.3.0", web.lb(V4), false);
        let first = merged.trim_end_matches("/24");
        eventually_eq("the one prefix", vec![first.to_owned()], || {
            let maps = site
                .netns()
                .sluice_objects()
                .into_iter()
                .map(|(_, object)| object);
            let maps = maps.filter(|it| {
                it["name"]
                    .as_str()
                    .is_some_and(|name| name.starts_with("prefixes"))
            });
            let elements = maps.flat_map(|it| it["elem"].as_array().cloned().unwrap_or_default());
            elements
                .map(|it| it[0]["concat"][0].as_str().unwrap().to_owned())
                .collect()
        });
    }
}

#[test]
fn touching_ranges_hold_to_their_first_and_last_address() {
    let ranges = [
        "192.0.2.4/30",
        "192.0.2.8/30",
        "2001:db8::4/126",
        "2001:db8::8/126",
    ];
    let web = guarded("web", 1).ranges(ranges);
    let site = Site::start([&web], &[]);
    for family in Family::BOTH {
        for host in [3, 4, 7, 8, 11, 12] {
            let source = family.documentation_ip(host);
            site.assert_verdict(source, web.lb(family), (4..12).contains(&host));
        }
    }
}

/// No socket may have such a source, so the verdict is read just past BPF.
#[test]
fn ranges_reach_both_ends_of_the_address_space() {
    let ends = [
        "0.0.0.0/31",
        "255.255.255.254/31",
        "::/127",
        "ffff:ffff:ffff:ffff:ffff:ffff:ffff:fffe/127",
    ];
    let services = [
        guarded("ends", 1).ranges(ends),
        guarded("middle", 2)
            .ranges(["0.0.0.0/0", "::/0"])
            .annotation(DENY, &ends.join(",")),
        guarded("everyone", 3).ranges(["0.0.0.0/0", "::/0"]),
    ];
    let site = Site::start(&services, &[]);
    let (wire, witness) = (
        Wire::to_node(&site.lab),
        Witness::past_bpf(site.netns(), "eth0"),
    );
    let (mut port, mut expected) = (1000, Vec::new());
    for (family, distance) in Family::BOTH
        .into_iter()
        .flat_map(|it| [(it, 0), (it, 1), (it, 2)])
    {
        for number in [distance, u128::MAX - distance] {
            let source: IpAddr = family.pick(
                Ipv4Addr::from_bits(number as u32).into(),
                Ipv6Addr::from_bits(number).into(),
            );
            for (service, admitted) in services.iter().zip([distance < 2, distance == 2, true]) {
                port += 1;
                expected.extend(admitted.then_some(port));
                wire.send(&Packet {
                    source: SocketAddr::new(source, port),
                    target: service.lb(family),
                    shape: Shape::Plain,
                });
            }
        }
    }
    eventually_eq("the admitted packets", expected, || {
        Vec::from_iter(witness.ports())
    });
}

/// Every second address from `2001:db8:1::`.
fn spaced(number: u32) -> Ipv6Addr {
    Ipv6Addr::from_bits((0x2001_0db8_0001_u128 << 80) | u128::from(2 * number))
}

#[test]
fn long_lists_apply_and_one_past_the_limit_closes_only_its_service() {
    let web = guarded("web", 1).only(V6);
    let with = |count| {
        web.clone()
            .ranges((0..count).map(|n| format!("{}/128", spaced(n))))
    };
    let other = guarded("other", 2);
    let mut site = Site::start([&with(20_000), &other], &[]);
    let assert_holds = |site: &Site, count: u32| {
        for number in [0, count / 2, count - 1] {
            site.assert_verdict(spaced(number), web.lb(V6), true);
            let gap = Ipv6Addr::from_bits(spaced(number).to_bits() + 1);
            site.assert_verdict(gap, web.lb(V6), false);
        }
        site.assert_verdict(spaced(count), web.lb(V6), false);
    };
    assert_holds(&site, 20_000);
    site.edit(&with(50_000));
    briefly(site.lab.client(spaced(49_999)).tcp(web.lb(V6))).wait_for_answer();
    assert_holds(&site, 50_000);

    site.edit(&with(50_001));
    for mode in MODES {
        if mode != "strict" {
            site.relaunch(&[&format!("--source-range-mode={mode}")]);
        }
        site.daemon
            .wait_for_log("has 50001 entries and the limit is 50000");
        site.assert_verdict(spaced(0), web.lb(V6), false);
        site.assert_guarded(other.lb(V6));
        assert_eq!(site.metric("closed", "web"), 1.0, "{mode}");
    }
}
