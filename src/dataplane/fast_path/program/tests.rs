//! Runs the real program in the kernel on single frames.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use etherparse::PacketBuilder;
use fastrand::Rng;

use super::*;
use crate::dataplane::bpf::run_on_frame;
use crate::dataplane::fast_path::flows::MOST_FLOWS;
use crate::flood::Handshake;
use crate::host::with_shipped_capabilities;
use crate::model::Protocol;

const REDIRECT: u32 = 7;
/// Since Linux 6.11: the frame comes with a sum of all its bytes, as from some cards, and the run
/// fails unless that is still true afterwards.
const WITH_WHOLE_SUM: u32 = 1 << 2;

fn load() -> (Program, Ways) {
    let loaded = with_shipped_capabilities(Program::load).unwrap();
    loaded.expect("BPF needs root")
}

pub fn random_flow(rng: &mut Rng) -> Flow {
    let is_v4 = rng.bool();
    let [client, dialled, server, seen_as] = std::array::from_fn(|_| {
        let ip = match is_v4 {
            true => IpAddr::from(Ipv4Addr::from_bits(rng.u32(..))),
            false => IpAddr::from(Ipv6Addr::from_bits(rng.u128(..))),
        };
        SocketAddr::new(ip, rng.u16(..))
    });
    Flow {
        protocol: [Protocol::Tcp, Protocol::Udp][rng.usize(..2)],
        client,
        dialled,
        server,
        seen_as: [client, seen_as][rng.usize(..2)],
        answered: true,
        assured: true,
        closed: false,
        handshake: Handshake::Done,
        window_scale: None,
        began_with_cookie: false,
        zone: None,
        has_reply_zone: false,
        id: 0,
    }
}

/// The kernel takes it to have come in on loopback, whose address is zeros.
fn frame(protocol: Protocol, [from, to]: [SocketAddr; 2], hops: u8, payload: &[u8]) -> Vec<u8> {
    let link = PacketBuilder::ethernet2([0; 6], [0; 6]);
    let network = match (from.ip(), to.ip()) {
        (IpAddr::V4(from), IpAddr::V4(to)) => link.ipv4(from.octets(), to.octets(), hops),
        (IpAddr::V6(from), IpAddr::V6(to)) => link.ipv6(from.octets(), to.octets(), hops),
        _ => panic!("the families differ"),
    };
    let (from, to, mut frame) = (from.port(), to.port(), Vec::new());
    let written = match protocol {
        Protocol::Tcp => (network.tcp(from, to, 1, 1024).ack(1)).write(&mut frame, payload),
        _ => network.udp(from, to).write(&mut frame, payload),
    };
    written.unwrap();
    frame
}

#[test]
fn a_frame_becomes_the_one_that_a_sender_would_have_built_with_every_sum_true() {
    let (program, mut ways) = load();
    let run = |frame: &mut [u8], flags| run_on_frame(program.code.descriptor(), frame, flags);
    let flags = run(&mut [0; 64], WITH_WHOLE_SUM).map_or(0, |_| WITH_WHOLE_SUM);
    println!("the whole sum is checked: {}", flags != 0);
    let later = monotonic_now() + Duration::from_secs(3600);
    let mut rng = Rng::with_seed(1);
    for _ in 0..2000 {
        let flow = random_flow(&mut rng);
        let directions = [
            ([flow.client, flow.dialled], [flow.seen_as, flow.server]),
            ([flow.server, flow.seen_as], [flow.dialled, flow.client]),
        ];
        let held = std::iter::zip(Tuple::both_of(&flow), Way::both_of(&flow, later));
        for ((tuple, way), (was, becomes)) in held.zip(directions) {
            ways.0.insert(tuple, way.with_hop_by_loopback(), 0).unwrap();
            let (hops, mut payload) = (rng.u8(2..), vec![0; rng.usize(..100)]);
            rng.fill(&mut payload);
            let mut sent = frame(flow.protocol, was, hops, &payload);
            let mut expected = frame(flow.protocol, becomes, hops - 1, &payload);
            if flow.protocol == Protocol::Udp && rng.u8(..4) == 0 {
                // It has no checksum, and must get none.
                let end = sent.len() - payload.len();
                sent[end - 2..end].fill(0);
                expected[end - 2..end].fill(0);
            }
            assert_eq!(run(&mut sent, flags).unwrap(), REDIRECT, "{flow:?}");
            assert_eq!(sent, expected, "{flow:?}");
        }
    }
}

#[test]
fn a_full_map_takes_no_more_and_holds_no_half_of_a_flow() {
    let (_program, mut ways) = load();
    let mut rng = Rng::with_seed(2);
    let first = random_flow(&mut rng);
    assert!(ways.insert(&first));
    let same_reply = Flow {
        dialled: first.server,
        ..first
    };
    assert!(!ways.insert(&same_reply));
    assert_eq!(ways.0.keys().count(), 2);

    let taken = (0..MOST_FLOWS + 10).filter(|_| ways.insert(&random_flow(&mut rng)));
    assert_eq!(taken.count(), MOST_FLOWS - 1);
    assert!(ways.is_in_use(&first));
}
