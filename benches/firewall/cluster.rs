//! Many policies, and many Nodes.

use std::net::Ipv4Addr;
use std::time::Instant;

use serde_json::{Value, json};

use crate::cpu_for;
use crate::rig::*;

/// An IPv4 load balancer with one port, and its slice.
pub fn balancer(lab: &Lab, number: u32, edit: impl Fn(Service) -> Service) -> Vec<Value> {
    let service = Service::new(&format!("s{number}"), number)
        .load_balancer()
        .only(V4);
    let service = service
        .spec(json!({"ports": [{"name": "tcp-80", "port": 80, "nodePort": 20_000 + number}]}));
    edit(service).with_slices([lab.pod("a")])
}

fn host(base: u8, number: u32) -> String {
    Ipv4Addr::from((u32::from(base) << 24) + 2 * number).to_string()
}

/// Each policy denies a list of its own.
pub fn policies() {
    println!("| Over 10,000 Services | Ready |\n|---|---|");
    let mut first = None;
    for (name, count, is_selective) in [
        ("no policy", 0, true),
        ("1,000 policies, of ten Services each", 1000, true),
        ("1,000 policies, of all Services each", 1000, false),
    ] {
        let (lab, files) = (Lab::new(), Manifests::new());
        let team = |number: u32| json!({"team": format!("t{}", number % 1000)});
        let service = |number| {
            balancer(&lab, number, |it| {
                it.patch(json!({"metadata": {"labels": team(number)}}))
            })
        };
        files.write_list("services.json", (1..=10_000).flat_map(service));
        let of_team = |number| {
            let name = format!("t{number}");
            let labels = if is_selective {
                team(number)
            } else {
                json!({})
            };
            let spec = json!({"deny": [name], "serviceSelector": {"matchLabels": labels}});
            [list(&name, &[&host(20, number)]), policy(&name, spec)]
        };
        files.write_list("policies.json", (0..count).flat_map(of_team));
        let began = Instant::now();
        let _daemon = lab.node().sluice(&files).start();
        let ready = began.elapsed();
        println!(
            "| {name} | {ready:.2?} (×{:.2}) |",
            ready.div_duration_f64(*first.get_or_insert(ready))
        );
    }
}

pub fn nodes() {
    const CHANGES: u32 = 50;
    let node = |number: u32| {
        json!({
            "apiVersion": "v1", "kind": "Node", "metadata": {"name": format!("n{number}")},
            "spec": {"podCIDR": format!("{}/24", host(30, number << 8))},
            "status": {"addresses": [{"type": "InternalIP", "address": host(20, number)}]},
        })
    };
    println!("| Nodes | CPU for a new Node | For a new veth |\n|---|---|---|");
    for count in [500, 5000] {
        let (lab, files) = (Lab::new(), Manifests::new());
        files.write_list("nodes.json", (0..count).map(node));
        files.apply_all(balancer(&lab, 1, |it| it));
        files.apply_all([
            list("feed", &["20.0.0.0/8"]),
            policy("edge", json!({"deny": ["feed"]})),
        ]);
        let daemon = lab.node().sluice(&files).start();
        let joining = cpu_for(&daemon, || {
            for number in count..count + CHANGES {
                files.apply(node(number));
                let client = lab.client(host(20, number));
                client.tcp(Service::new("s1", 1).lb(V4)).wait_for_answer();
            }
        });
        let plugging = cpu_for(&daemon, || {
            for number in 0..CHANGES {
                lab.node().netns.link(
                    &format!("veth{number}"),
                    &lab.switch,
                    &format!("peer{number}"),
                );
            }
        });
        println!(
            "| {count} | {:.2?} | {:.2?} |",
            joining / CHANGES,
            plugging / CHANGES
        );
    }
}
