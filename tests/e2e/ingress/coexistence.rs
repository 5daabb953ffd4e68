//! Another BPF program, such as a CNI's, is on the interface first.

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use super::frames::Wire;
use super::{Kind, wait_for_early_drop, wait_for_hooks};
use crate::rig::*;
use crate::source_ranges::{Site, guarded, listed, unlisted};

fn bpf(command: u32, attributes: &[u32]) -> OwnedFd {
    let (address, size) = (attributes.as_ptr(), size_of_val(attributes));
    // SAFETY: the kernel only reads the attributes of these commands, and what they point to.
    let descriptor = unsafe { libc::syscall(libc::SYS_bpf, command, address, size) };
    assert!(descriptor >= 0, "{}", std::io::Error::last_os_error());
    // SAFETY: the kernel has just made this descriptor.
    unsafe { OwnedFd::from_raw_fd(descriptor as i32) }
}

/// Attaches a program that gives every packet on `eth0` one verdict, until the result is dropped.
pub fn attach_neighbour(netns: &Netns, kind: Kind, verdict: u32) -> OwnedFd {
    const PROGRAM_LOAD: u32 = 5;
    const LINK_CREATE: u32 = 28;
    let (program_type, attach_type) = if kind == Kind::Xdp { (6, 37) } else { (3, 46) };
    // `r0 = verdict; exit`.
    let instructions = [0xb7 | u64::from(verdict) << 32, 0x95];
    let halves = |address: u64| [address as u32, (address >> 32) as u32];
    let code = halves(instructions.as_ptr() as u64);
    let licence = halves(c"GPL".as_ptr() as u64);
    let program = bpf(PROGRAM_LOAD, &[[program_type, 2], code, licence].concat());
    netns.run(|| {
        let index = nix::net::if_::if_nametoindex("eth0").unwrap();
        bpf(
            LINK_CREATE,
            &[program.as_raw_fd() as u32, index, attach_type],
        )
    })
}

#[test]
fn a_program_that_holds_xdp_keeps_it_until_it_leaves() {
    const XDP_PASS: u32 = 2;
    let (lab, web) = (Lab::new(), guarded("web", 1));
    let neighbour = attach_neighbour(&lab.node().netns, Kind::Xdp, XDP_PASS);
    let program = |netns: &Netns| netns.ip("link show eth0");
    let before = program(&lab.node().netns);
    assert!(before.contains("prog/xdp"), "{before}");

    let site = Site::start_in(lab, [&web], &[Kind::Xdp.flag()]);
    site.daemon
        .wait_for_log("cannot attach the early drop in BPF");
    wait_for_hooks(&site, Kind::Nftables, &["eth0"]);
    assert_eq!(program(site.netns()), before);

    drop(neighbour);
    wait_for_hooks(&site, Kind::Xdp, &["eth0"]);
    wait_for_early_drop(&site, &Wire::to_node(&site.lab), &web);
}

#[test]
fn a_program_at_tcx_gets_every_packet_that_is_not_dropped() {
    const TC_ACT_SHOT: u32 = 2;
    let web = guarded("web", 1);
    if Kind::automatic() != Kind::Tcx {
        let site = Site::start([&web], &[Kind::Tcx.flag()]);
        return wait_for_hooks(&site, Kind::Tc, &["eth0"]);
    }
    let mut site = Site::start([&web], &["--ingress-interfaces=none"]);
    site.assert_guarded(web.lb(V4));
    let neighbour = attach_neighbour(site.netns(), Kind::Tcx, TC_ACT_SHOT);
    site.relaunch(&[]);
    wait_for_hooks(&site, Kind::Tcx, &["eth0"]);
    // Ours runs first, or it would count nothing. The neighbour then drops what ours admits.
    eventually("a denied packet to be counted", || {
        let before = site.metric("denied_packets_total", "web");
        site.assert_verdict(unlisted(V4), web.lb(V4), false);
        before > 2.0
    });
    site.assert_verdict(listed(V4), web.lb(V4), false);
    drop(neighbour);
    site.lab
        .client(listed(V4))
        .tcp(web.lb(V4))
        .wait_for_pod("a");
}
