//! Where a base chain hooks in.

use super::numbers::{CHAIN_HOOK, CHAIN_POLICY, CHAIN_TYPE, HOOK_DEVICE, HOOK_NUMBER};
use crate::wire::Writer;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Hook<'a> {
    Prerouting,
    Input,
    Forward,
    Output,
    Postrouting,
    /// A device's ingress, in a `netdev` table.
    NetdevIngress(&'a str),
}

/// Its policy is always to accept.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct BaseChain<'a> {
    hook: Hook<'a>,
    priority: i32,
    kind: &'static str,
    offloaded: bool,
}

impl<'a> BaseChain<'a> {
    pub fn filter(hook: Hook<'a>, priority: i32) -> Self {
        Self {
            hook,
            priority,
            kind: "filter",
            offloaded: false,
        }
    }

    pub fn nat(hook: Hook<'a>, priority: i32) -> Self {
        Self {
            kind: "nat",
            ..Self::filter(hook, priority)
        }
    }

    /// Has the card run the chain.
    pub fn offloaded(self) -> Self {
        Self {
            offloaded: true,
            ..self
        }
    }

    pub(super) fn write(&self, chain: &mut Writer) {
        const FLAGS: u16 = 10;
        const HOOK_PRIORITY: u16 = 2;
        const BASE_AND_OFFLOADED: u32 = 0b11;

        let (number, device) = match self.hook {
            Hook::Prerouting => (0, None),
            Hook::Input => (1, None),
            Hook::Forward => (2, None),
            Hook::Output => (3, None),
            Hook::Postrouting => (4, None),
            Hook::NetdevIngress(device) => (0, Some(device)),
        };
        chain
            .text(CHAIN_TYPE, self.kind)
            .u32(CHAIN_POLICY, libc::NF_ACCEPT as u32)
            .nest(CHAIN_HOOK, |hook| {
                hook.u32(HOOK_NUMBER, number)
                    .u32(HOOK_PRIORITY, self.priority.cast_unsigned());
                if let Some(device) = device {
                    hook.text(HOOK_DEVICE, device);
                }
            });
        if self.offloaded {
            chain.u32(FLAGS, BASE_AND_OFFLOADED);
        }
    }
}
