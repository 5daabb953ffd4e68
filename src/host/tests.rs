//! Against the real kernel, each test in a network namespace of its own.

use std::io::Write;
use std::process::{Command, Stdio};
use std::time::Duration;

use nix::sched::{CloneFlags, unshare};
use tokio::sync::watch::Receiver;

use super::*;
use crate::plan::NodeRules;

fn enter_new_namespace() {
    unshare(CloneFlags::CLONE_NEWNET).expect("these tests need root");
}

fn ip(commands: &str) {
    let mut child = Command::new("ip")
        .args(["-batch", "-"])
        .stdin(Stdio::piped())
        .spawn()
        .unwrap();
    writeln!(child.stdin.take().unwrap(), "{commands}").unwrap();
    assert!(child.wait().unwrap().success(), "{commands}");
}

/// A link that is up, with the address 192.0.`subnet`.1/24.
fn plug(name: &str, subnet: u8) {
    ip(&format!(
        "link add {name} up type veth peer name p-{name}
         link set p-{name} up
         address add 192.0.{subnet}.1/24 dev {name}"
    ));
}

async fn until(host: &mut Receiver<Host>, condition: impl FnMut(&Host) -> bool) {
    let wait = tokio::time::timeout(Duration::from_secs(60), host.wait_for(condition));
    let met = wait.await.is_ok();
    assert!(met, "{:#?}", *host.borrow());
}

fn hooked(host: &Host, wanted: &IngressInterfaces, node_addresses: &[IpAddr]) -> Vec<String> {
    let links = host.ingress_links(wanted, node_addresses);
    links.iter().map(|link| link.name.clone()).collect()
}

async fn until_hooked(host: &mut Receiver<Host>, node_addresses: &[IpAddr], names: &[&str]) {
    until(host, |host| {
        hooked(host, &IngressInterfaces::Auto, node_addresses) == names
    })
    .await;
}

#[tokio::test]
async fn a_node_address_is_followed_through_hot_plug_rename_move_and_removal() {
    enter_new_namespace();
    let node = ["192.0.2.1".parse().unwrap()];
    let mut host = watch().await.unwrap();
    plug("eth0", 2);
    plug("eth1", 3);
    until_hooked(&mut host, &node, &["eth0"]).await;
    ip("link set eth0 down\nlink set eth0 name wan");
    until_hooked(&mut host, &node, &["wan"]).await;
    ip("address flush dev wan\naddress add 192.0.2.1 peer 192.0.2.9 dev eth1");
    until_hooked(&mut host, &node, &["eth1"]).await;
    ip("link set eth1 address 02:00:00:00:00:07");
    let changed = |link: &Link| link.hardware_address == Some([2, 0, 0, 0, 0, 7]);
    until(&mut host, |host| host.links.iter().any(changed)).await;
    ip("link del eth1");
    until(&mut host, |host| {
        !host.addresses().iter().any(IpAddr::is_ipv4)
    })
    .await;
}

#[tokio::test]
async fn default_routes_count_until_they_go_even_in_silence() {
    enter_new_namespace();
    plug("eth0", 2);
    plug("eth1", 3);
    plug("eth2", 4);
    ip(
        "route add default nexthop via 192.0.2.9 nexthop via 192.0.3.9
        route add 198.51.100.0/24 via 192.0.4.9",
    );
    let mut host = watch().await.unwrap();
    until_hooked(&mut host, &[], &["eth0", "eth1"]).await;
    ip("route replace default via 192.0.3.9");
    until_hooked(&mut host, &[], &["eth1"]).await;
    ip("route add ::/0 via fe80::9 dev eth2 table 7");
    until_hooked(&mut host, &[], &["eth1", "eth2"]).await;
    ip("link set eth1 down");
    until_hooked(&mut host, &[], &["eth2"]).await;
}

#[tokio::test]
async fn a_bridge_is_hooked_and_its_ports_and_loopback_are_not() {
    enter_new_namespace();
    plug("eth0", 2);
    let wanted = IngressInterfaces::Named(vec!["eth?".into(), "br*".into(), "lo".into()]);
    let mut host = watch().await.unwrap();
    ip("link add br0 type bridge\nlink set eth0 master br0");
    until(&mut host, |host| hooked(host, &wanted, &[]) == ["br0"]).await;
    ip("link set eth0 nomaster");
    until(&mut host, |host| {
        hooked(host, &wanted, &[]) == ["eth0", "br0"]
    })
    .await;
    assert!(hooked(&host.borrow(), &IngressInterfaces::None, &[]).is_empty());
}

#[tokio::test]
async fn an_overrun_loses_nothing() {
    enter_new_namespace();
    let mut host = watch().await.unwrap();
    // The runtime has one thread, so nothing is read while `ip` runs.
    let each = |verb: &str, numbers: std::ops::Range<u32>| -> String {
        numbers
            .map(|n| format!("address {verb} 198.18.{}.{}/32 dev lo\n", n / 256, n % 256))
            .collect()
    };
    ip(&(each("add", 0..3000) + &each("del", 0..2990)));
    let left: BTreeSet<_> = (2990..3000)
        .map(|n| IpAddr::from([198, 18, (n / 256) as u8, (n % 256) as u8]))
        .collect();
    until(&mut host, |host| host.addresses() == left).await;
}

#[tokio::test]
async fn an_event_that_changes_nothing_is_not_published() {
    enter_new_namespace();
    ip("link set lo up");
    let mut host = watch().await.unwrap();
    ip("link set lo txqueuelen 7\nroute add 198.51.100.0/24 dev lo");
    let published = tokio::time::timeout(Duration::from_millis(300), host.changed());
    assert!(published.await.is_err());
}

#[test]
fn the_lock_has_one_holder_per_namespace_until_its_socket_closes() {
    enter_new_namespace();
    let held = InstanceLock::try_acquire().unwrap();
    assert!(held.is_some());
    assert!(InstanceLock::try_acquire().unwrap().is_none());
    std::thread::spawn(|| {
        enter_new_namespace();
        assert!(InstanceLock::try_acquire().unwrap().is_some());
    })
    .join()
    .unwrap();
    drop(held);
    InstanceLock::acquire().unwrap();
}

#[tokio::test]
async fn node_ports_answer_on_local_routes_and_never_on_the_ipvs_device() {
    enter_new_namespace();
    plug("eth0", 2);
    plug(IPVS_DEVICE, 3);
    ip("link set lo up\naddress add 192.0.2.1/32 dev kube-ipvs0");
    let mut host = watch().await.unwrap();
    let rules = NodeRules::default();
    let answers = |host: &Host, address: &str| {
        host.view()
            .node_port_addresses(&rules)
            .contains(address.parse().unwrap())
    };
    let addresses = |list: Vec<IpAddr>| format!("{list:?}");
    assert_eq!(
        addresses(host.borrow().node_port_addresses(&rules)),
        "[192.0.2.1]"
    );
    assert_eq!(
        addresses(host.borrow().never_node_port_addresses()),
        "[192.0.3.1]"
    );
    for address in ["192.0.3.1", "127.0.0.1", "::1", "198.51.100.7"] {
        assert!(!answers(&host.borrow(), address), "{address}");
    }

    for (change, address) in [
        ("route add local 198.51.100.7 dev eth0", "198.51.100.7"),
        ("route add local 2001:db8::/64 dev lo", "2001:db8::7"),
        ("address add 203.0.113.1/24 dev lo", "203.0.113.7"),
    ] {
        ip(change);
        until(&mut host, |host| answers(host, address)).await;
        ip(&change.replace(" add ", " del "));
        until(&mut host, |host| !answers(host, address)).await;
    }
}

#[tokio::test]
async fn a_pod_link_does_not_face_outside_and_a_card_and_its_bridge_do() {
    enter_new_namespace();
    plug("eth0", 2);
    plug("pod", 3);
    ip("route add default via 192.0.2.9
        link add cni0 type bridge
        link set pod master cni0
        link add card link eth0 type macvlan");
    let outside = |host: &Host| Vec::from_iter(host.outside_links().into_iter().map(|it| it.name));
    let mut host = watch().await.unwrap();
    assert_eq!(outside(&host.borrow()), ["eth0", "card"]);
    ip("link add br0 type bridge\nlink set card master br0");
    until(&mut host, |host| outside(host) == ["eth0", "br0"]).await;

    let has_guests = |host: &Host| host.outside_links().iter().any(|it| it.has_guests);
    assert!(!has_guests(&host.borrow()));
    ip("link set pod master br0");
    until(&mut host, has_guests).await;
}
