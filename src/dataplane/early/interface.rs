//! The early drop on one link.

use std::time::Instant;

use super::EarlyKind;
use super::bpf::{Attachment, Hook, Program};
use super::choice::bpf_hook;
use super::retry::Retry;
use crate::dataplane::bpf::TcFilter;
use crate::host::Link;
use crate::observe::EarlyDropKind;

pub struct Interface {
    pub link: Link,
    /// Whoever sends by it counts as a pod, which BPF cannot know.
    pub leads_to_pods: bool,
    bpf: Option<Attachment>,
    bpf_retry: Retry,
    nftables: IngressHook,
    nftables_retry: Retry,
}

#[derive(Debug, Clone, PartialEq, Eq)]
enum IngressHook {
    Absent,
    /// Holds the kernel's error, once that is known.
    Requested(Option<String>),
    Present,
}

impl Interface {
    pub fn new(link: Link) -> Self {
        Self {
            link,
            leads_to_pods: false,
            bpf: None,
            bpf_retry: Retry::default(),
            nftables: IngressHook::Absent,
            nftables_retry: Retry::default(),
        }
    }

    pub fn kind(&self) -> EarlyDropKind {
        match &self.bpf {
            Some(attachment) => attachment.kind(),
            None if self.nftables == IngressHook::Present => EarlyDropKind::Nftables,
            None => EarlyDropKind::None,
        }
    }

    pub fn bpf_hook(&self, kind: EarlyKind) -> Option<Hook> {
        match self.leads_to_pods {
            true => None,
            false => bpf_hook(kind, &self.link),
        }
    }

    pub fn has_bpf(&self) -> bool {
        self.bpf.is_some()
    }

    pub fn wants_hook(&self) -> bool {
        self.nftables != IngressHook::Absent
    }

    pub fn next_retry(&self) -> Option<Instant> {
        let hook = self.nftables_retry.at().filter(|_| !self.wants_hook());
        hook.into_iter().chain(self.bpf_retry.at()).min()
    }

    /// When to see whether a classic filter has been lost.
    pub fn next_look(&self, now: Instant) -> Option<Instant> {
        (self.kind() == EarlyDropKind::Tc).then(|| now + TcFilter::LOOK_PERIOD)
    }

    pub fn keep_bpf(&mut self, program: &Program, now: Instant) {
        let interface = &self.link.name;
        self.bpf.take_if(|attachment| attachment.is_lost());
        if let Some(attachment) = &mut self.bpf {
            return attachment.follow(&self.link);
        }
        if !self.bpf_retry.is_due(now) {
            return;
        }
        match program.attach(&self.link) {
            Ok(attachment) => {
                let kind = attachment.kind().name();
                tracing::info!(?interface, kind, "dropping denied packets at ingress");
                (self.bpf, self.bpf_retry) = (Some(attachment), Retry::default());
            }
            Err(error) if self.bpf_retry.failed(now) => tracing::warn!(
                ?interface,
                error = format!("{error:#}"),
                "cannot attach the early drop in BPF for now; source ranges still hold"
            ),
            Err(_) => {}
        }
    }

    /// Many drivers reset the link when XDP comes or goes. It therefore stays once it is on, or
    /// a tenant could cut the node off by adding and removing a guard.
    pub fn release_bpf(&mut self, hook: Option<Hook>) {
        self.bpf_retry = Retry::default();
        if hook != Some(Hook::Xdp) {
            self.bpf = None;
        }
    }

    pub fn want_hook(&mut self, wanted: bool, now: Instant) {
        if !wanted {
            (self.nftables, self.nftables_retry) = (IngressHook::Absent, Retry::default());
        } else if !self.wants_hook() && self.nftables_retry.is_due(now) {
            self.nftables = IngressHook::Requested(None);
        }
    }

    pub fn note_refusal(&mut self, error: String) {
        if matches!(self.nftables, IngressHook::Requested(_)) {
            self.nftables = IngressHook::Requested(Some(error));
        }
    }

    pub fn note_hook(&mut self, is_present: bool, now: Instant) {
        let interface = &self.link.name;
        let error = match &self.nftables {
            IngressHook::Absent => return,
            IngressHook::Present if is_present => return,
            IngressHook::Present => None,
            IngressHook::Requested(error) => error.as_deref(),
        };
        if is_present {
            let kind = EarlyDropKind::Nftables.name();
            tracing::info!(?interface, kind, "dropping denied packets at ingress");
            (self.nftables, self.nftables_retry) = (IngressHook::Present, Retry::default());
            return;
        }
        if self.nftables_retry.failed(now) {
            tracing::warn!(
                ?interface,
                error,
                "cannot drop denied packets at ingress; source ranges still hold, before DNAT"
            );
        }
        self.nftables = IngressHook::Absent;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refused_hook_is_asked_for_again_after_a_pause() {
        let (mut interface, start) = (Interface::new(Link::default()), Instant::now());
        interface.want_hook(true, start);
        interface.note_hook(false, start);
        interface.want_hook(true, start);
        assert!(!interface.wants_hook());

        let due = interface.next_retry().unwrap();
        interface.want_hook(true, due);
        assert!(interface.wants_hook());
        assert_eq!(interface.next_retry(), None);
        interface.note_hook(true, due);
        assert_eq!(interface.kind(), EarlyDropKind::Nftables);
    }
}
