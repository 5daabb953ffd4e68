//! Conntrack takes a flow back at any moment.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};

use super::*;

/// Far more than a window, so that conntrack loses track of it.
const STRETCH: usize = 8 << 20;
const BULK_PORT: u16 = 9000;

struct Transfer {
    client: Connection,
    server: TcpStream,
}

impl Transfer {
    /// A stretch in each direction, in which every byte is checked.
    fn go_on(&self) {
        let (sent, mut received) = ([0x5a; 1 << 15], [0; 1 << 15]);
        let server = socket2::SockRef::from(&self.server);
        let (client, server) = (self.client.socket(), &*server);
        for (mut from, mut to) in [(client, server), (server, client)] {
            to.set_read_timeout(Some(wait::deadline())).unwrap();
            for _ in 0..STRETCH / sent.len() {
                from.write_all(&sent).unwrap();
                to.read_exact(&mut received).unwrap();
                assert!(sent == received);
            }
        }
    }
}

fn survives_restarts(flags: &[&str], family: Family) {
    let mut site = Site::start(Lab::new(), flags);
    let mut slice = site.web.slice(family, [site.lab.pod("a")]);
    slice.0["ports"][0]["port"] = BULK_PORT.into();
    site.files.apply(slice);
    site.lab.settle(&site.files);
    let pod = site.lab.pod("a");
    let address = SocketAddr::new(pod.ip(family), BULK_PORT);
    let listener = pod.netns.run(|| TcpListener::bind(address)).unwrap();
    let transfer = Transfer {
        client: site.lab.outsider().tcp(site.web.lb(family)).connect(),
        server: listener.accept().unwrap().0,
    };
    let slow_packets = |site: &Site| {
        site.take_slow_packets();
        transfer.go_on();
        site.take_slow_packets()
    };
    let go_fast = |site: &Site| eventually("the fast path", || slow_packets(site) < 10);
    // An entry that waits for an ACK has 300 s.
    let lasts_for_hours = |site: &Site| {
        let entry = site.entry_of(&transfer.client);
        let seconds = entry.split_whitespace().nth(2).unwrap().parse::<u32>();
        entry.contains("ESTABLISHED") && seconds.unwrap() > 3600
    };

    go_fast(&site);
    site.daemon.kill();
    eventually("the slow path", || slow_packets(&site) > 200);
    site.daemon.restart();
    go_fast(&site);
    assert!(site.daemon.stop().success());
    assert!(lasts_for_hours(&site));
    assert!(slow_packets(&site) > 200);
    let filters = site.node().tc("filter show dev pod-a ingress");
    assert!(!filters.contains("kube-sluice"), "{filters}");

    site.daemon.restart();
    go_fast(&site);
    let Transfer { client, server } = transfer;
    server.set_read_timeout(Some(wait::deadline())).unwrap();
    drop(client);
    let reset = (&server).read(&mut [0]).unwrap_err();
    assert_eq!(reset.kind(), std::io::ErrorKind::ConnectionReset);
}

#[test]
fn a_transfer_survives_a_kill_and_a_stop_where_stray_segments_are_dropped() {
    survives_restarts(&["--proxy-mode=iptables"], V4);
}

#[test]
fn a_transfer_survives_a_kill_and_a_stop_as_a_classic_filter() {
    survives_restarts(&["--early-drop=tc"], V6);
}

#[test]
fn an_entry_lives_as_long_as_it_would_have() {
    let site = Site::start(Lab::new(), &[]);
    let [tcp, udp, ..] = site.connect_from(7);
    let flows = [tcp, udp];
    site.wait_until_fast(&flows);
    let seconds_left = |flow| {
        let entry = site.entry_of(flow);
        entry
            .split_whitespace()
            .nth(2)
            .unwrap()
            .parse::<u32>()
            .unwrap()
    };

    // The first packet of a flow that is new on the fast path goes slowly, and its ACK does not.
    eventually("the TCP entry to last", || seconds_left(&flows[0]) > 3600);
    (site.node()).sysctl("netfilter/nf_conntrack_udp_timeout_stream", "500");
    eventually("the UDP entry to be refreshed", || {
        assert!(site.slow_packets_of(&flows) < ROUND_TRIPS);
        seconds_left(&flows[1]) > 400
    });
    eventually("the TCP entry to last", || seconds_left(&flows[0]) > 3600);
}
