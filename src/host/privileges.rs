//! Gives up the capabilities that the daemon does not serve with. They belong to a thread, and a
//! new thread inherits them.

use std::io;

use rustix::thread::{
    CapabilitySet, capabilities, remove_capability_from_bounding_set, set_capabilities,
    set_no_new_privs,
};

/// Runs `work` if the process has CAP_SYS_ADMIN, and then gives that up for good. The process
/// must have no other thread yet.
pub fn spend_sys_admin<T>(work: impl FnOnce() -> Option<T>) -> io::Result<Option<T>> {
    let held = capabilities(None)?.permitted;
    if !held.contains(CapabilitySet::SYS_ADMIN) {
        return Ok(None);
    }
    let outcome = work();
    // Root would get it back by running a program, such as a credential plugin. Shrinking the
    // bounding set takes CAP_SETPCAP.
    remove_capability_from_bounding_set(CapabilitySet::SYS_ADMIN)
        .or_else(|_| set_no_new_privs(true))?;
    keep_only(held - CapabilitySet::SYS_ADMIN)?;
    Ok(outcome)
}

/// Runs `work` with no more capabilities than the manifests and the systemd unit grant. The
/// verifier lets root's programs do more, so a trial as root would prove nothing.
pub fn with_shipped_capabilities<T: Send>(work: impl FnOnce() -> T + Send) -> io::Result<T> {
    let limited = || keep_only(CapabilitySet::NET_ADMIN | CapabilitySet::BPF).map(|()| work());
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().spawn_scoped(scope, limited)?;
        (thread.join()).unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

fn keep_only(kept: CapabilitySet) -> io::Result<()> {
    let mut sets = capabilities(None)?;
    sets.effective &= kept;
    sets.permitted &= kept;
    sets.inheritable &= kept;
    Ok(set_capabilities(None, sets)?)
}
