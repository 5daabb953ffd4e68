//! No transaction is large, and a restart that finds nothing changed makes none.
//!
//! The kernel holds 4 KiB for each event until its commit ends, so events stand for memory here.

use std::net::{IpAddr, Ipv4Addr};
use std::os::fd::AsRawFd;

use nix::sys::socket::{
    AddressFamily, MsgFlags, NetlinkAddr, SockFlag, SockProtocol, SockType, bind, recv, setsockopt,
    socket, sockopt,
};

use crate::faults::Served;
use crate::rig::daemon::Launch;
use crate::rig::*;

/// 20 MiB of the kernel's memory.
const MOST_EVENTS: usize = 5000;

/// Runs `work` beside a listener, and returns the number of events in each commit.
pub fn commits_during(netns: &Netns, work: impl FnOnce()) -> Vec<usize> {
    const NEW_GENERATION: u16 = (libc::NFNL_SUBSYS_NFTABLES as u16) << 8 | 15;
    let listener = netns
        .run(|| {
            socket(
                AddressFamily::Netlink,
                SockType::Raw,
                SockFlag::SOCK_CLOEXEC,
                SockProtocol::NetlinkNetFilter,
            )
        })
        .unwrap();
    setsockopt(&listener, sockopt::RcvBufForce, &(128 << 20)).unwrap();
    bind(
        listener.as_raw_fd(),
        &NetlinkAddr::new(0, 1 << (libc::NFNLGRP_NFTABLES - 1)),
    )
    .unwrap();
    work();

    let (mut commits, mut events, mut datagram) = (Vec::new(), 0, vec![0; 1 << 16]);
    loop {
        let mut rest = match recv(listener.as_raw_fd(), &mut datagram, MsgFlags::MSG_DONTWAIT) {
            Err(nix::Error::EAGAIN) => return commits,
            outcome => &datagram[..outcome.unwrap()],
        };
        while let Some(&[l0, l1, l2, l3, k0, k1]) = rest.first_chunk() {
            match u16::from_ne_bytes([k0, k1]) {
                NEW_GENERATION => commits.push(std::mem::take(&mut events)),
                _ => events += 1,
            }
            rest = &rest[(u32::from_ne_bytes([l0, l1, l2, l3]) as usize).next_multiple_of(4)..];
        }
    }
}

/// This is 5,500 elements, and in format 1 it is 10,000 rules besides.
fn large() -> Vec<serde_json::Value> {
    let ports = Vec::from_iter((80..90).map(|port| (Protocol::Tcp, port)));
    let address = |n: u32| IpAddr::from(Ipv4Addr::from_bits(0x0af5_0001 + n));
    Service::new("large", 3)
        .only(V4)
        .ports(&ports)
        .affinity(60)
        .with_slices((0..500).map(address))
}

fn wait_for_services(node: &Served, count: f64) {
    eventually_eq("the Services", Some(count), || {
        node.daemon.metric("sluice_services")
    });
}

#[track_caller]
fn assert_bounded(commits: &[usize]) {
    let (largest, all) = (commits.iter().max(), commits.iter().sum::<usize>());
    assert!(
        all > MOST_EVENTS && largest <= Some(&MOST_EVENTS),
        "{commits:?}"
    );
}

#[test]
fn an_edit_a_repair_and_a_deletion_go_in_bounded_transactions() {
    let node = Served::start_unowned();
    let bystander = node.allowed(V4).stream();
    assert_bounded(&commits_during(node.netns(), || {
        node.files.write_list("large.json", large());
        wait_for_services(&node, 3.0);
    }));
    bystander.finish().assert_all_answered();
    assert_bounded(&commits_during(node.netns(), || {
        node.netns().nft("flush ruleset");
        eventually("the repair", || node.repairs() > 0.0);
    }));
    assert_bounded(&commits_during(node.netns(), || {
        node.files.write_list("large.json", [(); 0]);
        eventually("its backends to go", || {
            !node
                .netns()
                .nft(&format!("list map {} backends4", ruleset::TABLE))
                .contains("10.245.")
        });
    }));
}

#[test]
fn so_do_an_upgrade_and_the_cleanup_of_format_1() {
    let format1 = |launch: Launch| launch.program(api_server::asset("kube-sluice-b8b45c8"));
    let mut node = Served::start_in(Lab::new(), format1);
    node.files.write_list("large.json", large());
    wait_for_services(&node, 3.0);
    node.daemon.kill();
    let netns = node.netns().clone();
    assert_bounded(&commits_during(&netns, || {
        node.daemon = node.lab.node().sluice(&node.files).start()
    }));

    node.daemon.kill();
    // The control: one transaction of format 1 is past the bound.
    let commits = commits_during(&netns, || {
        format1(node.lab.node().sluice(&node.files)).start().kill()
    });
    assert!(commits.iter().max() > Some(&MOST_EVENTS), "{commits:?}");
    assert_bounded(&commits_during(&netns, || {
        assert!(
            Launch::bare(&netns)
                .arg("--cleanup")
                .command()
                .status()
                .unwrap()
                .success()
        );
    }));
}

#[test]
fn a_restart_that_finds_nothing_changed_writes_nothing_but_its_ownership() {
    let flags = [
        "--early-drop=nftables",
        "--service-metrics",
        "--denial-log-rate=1",
        "--proxy-mode=iptables",
    ];
    let mut node = Served::start_in(Lab::new(), |launch| launch.args(flags));
    let fenced = Service::new("fenced", 4)
        .load_balancer()
        .ranges(["2001:db8::/80"]);
    let hashed = Service::new("hashed", 5).annotation("kube-sluice/load-balancing", "maglev");
    node.files.write_list(
        "more.json",
        [
            large(),
            fenced.with_slices([node.lab.pod("a")]),
            hashed.with_slices([node.lab.pod("a")]),
        ]
        .concat(),
    );
    wait_for_services(&node, 5.0);
    node.daemon.restart();

    let netns = node.netns().clone();
    let commits = commits_during(&netns, || node.daemon.restart());
    assert!(commits.iter().sum::<usize>() <= 1, "{commits:?}");
    node.assert_serving();

    node.daemon.kill();
    node.files.apply_all(node.open.slices([node.lab.pod("a")]));
    let events: usize = commits_during(&netns, || node.daemon.restart())
        .iter()
        .sum();
    assert!(
        (2..40).contains(&events),
        "{events} events for one changed Service"
    );
}
