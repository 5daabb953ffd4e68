//! Loads the program, and attaches it to links.
//!
//! Nothing is pinned. The program stops dropping when its process ends, however that happens, so
//! no early drop is ever older than the guards in nftables.

use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, PoisonError};

use aya::maps::{HashMap as BpfHashMap, Map, MapData};

use super::layout::State;
use super::pauses::Pauses;
use super::sets::Sets;
use super::writer::GuardMaps;
use super::{Drops, Writer, Zones};
use crate::dataplane::bpf::{
    self, ConntrackModule, KernelFunctions, LoadError, Object, ProgramKind, TcFilter,
};
use crate::dataplane::early::EarlySettings;
use crate::host::Link;
use crate::observe::EarlyDropKind;

const OBJECT: &[u8] = include_bytes!("../../../../bpf/early_drop.o");
/// The functions of conntrack that the program calls, in the order that its source numbers them.
pub const KERNEL_FUNCTIONS: [&str; 3] =
    ["bpf_skb_ct_lookup", "bpf_xdp_ct_lookup", "bpf_ct_release"];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Hook {
    Tcx,
    /// A classic tc filter.
    Tc,
    Xdp,
}

type Macs = Arc<Mutex<BpfHashMap<MapData, u32, [u8; 6]>>>;

pub struct Program {
    object: Object,
    hook: Hook,
    /// What is attached to links.
    entry: OwnedFd,
    /// A classic filter drops only while this is open.
    _while_alive: Option<Map>,
    /// The filter for [`Zones`]. `None` if the program cannot ask conntrack.
    zone_filter: Option<OwnedFd>,
    macs: Macs,
}

impl Program {
    /// A kernel without tcx gets a classic filter in its place.
    pub fn load(hook: Hook, module: Option<&ConntrackModule>) -> Result<Self, LoadError> {
        // This is cheap, and fails if BPF is forbidden. Reading the kernel's BTF is not cheap.
        let object = Object::new(OBJECT)?;
        let hook = match hook {
            Hook::Tcx if !bpf::has_tcx() => Hook::Tc,
            other => other,
        };
        if let Some(functions) =
            releasing_memory(|| KernelFunctions::find(&KERNEL_FUNCTIONS, module))
        {
            match Self::load_calling(object, hook, Some(&functions)) {
                Err(error) if !error.is_passing() => {
                    tracing::info!("BPF cannot ask conntrack: {error}");
                    return Self::load_without_conntrack(hook);
                }
                outcome => return outcome,
            }
        }
        Self::load_calling(object, hook, None)
    }

    pub(super) fn load_without_conntrack(hook: Hook) -> Result<Self, LoadError> {
        Self::load_calling(Object::new(OBJECT)?, hook, None)
    }

    fn load_calling(
        mut object: Object,
        hook: Hook,
        functions: Option<&KernelFunctions>,
    ) -> Result<Self, LoadError> {
        let judge = match hook {
            Hook::Tcx | Hook::Tc => {
                object.load("sluice_tcx", ProgramKind::Classifier, functions)?
            }
            Hook::Xdp => object.load("sluice_xdp", ProgramKind::Xdp, functions)?,
        };
        let zone_filter =
            functions.map(|_| object.load("sluice_zones", ProgramKind::SocketFilter, None));
        let (entry, while_alive) = match hook {
            Hook::Tc => (
                object.load("sluice_tc", ProgramKind::Classifier, None)?,
                Some(object.fill_program_array("while_alive", judge)?),
            ),
            Hook::Tcx | Hook::Xdp => (judge, None),
        };
        Ok(Self {
            macs: Arc::new(Mutex::new(object.take_map("macs")?)),
            object,
            hook,
            entry,
            _while_alive: while_alive,
            zone_filter: zone_filter.transpose()?,
        })
    }

    pub fn hook(&self) -> Hook {
        self.hook
    }

    pub fn can_ask_conntrack(&self) -> bool {
        self.zone_filter.is_some()
    }

    /// Hands the maps to those who write and read them. It can be called once.
    pub fn take_maps(&mut self, settings: &EarlySettings) -> anyhow::Result<(Writer, Drops)> {
        let object = &mut self.object;
        let state = State {
            generation: 0,
            second: 0,
            samples_per_second: 0,
            asks_conntrack: 0,
        };
        let pauses = Pauses::new(object.take_map("pauses")?, object.take_map(".bss")?, state);
        let guards = GuardMaps::new(
            object.take_map("frontends")?,
            Sets::new(object.take_map("pages")?),
            settings.stateless,
        );
        let drops = Drops {
            totals: object.take_map("drops")?,
            sources: object.take_map("sources")?,
            samples: object.take_map("samples")?,
            pauses: pauses.clone(),
        };
        Ok((Writer::start(guards, pauses)?, drops))
    }

    /// The program asks conntrack only with the leave of the result. `report` hears whether it does.
    pub fn watch_zones(
        &self,
        drops: &Drops,
        report: impl Fn(bool) + Send + 'static,
    ) -> anyhow::Result<Option<Zones>> {
        let watch = |filter| Zones::watch(filter, drops.pauses.clone(), Box::new(report));
        Ok(self.zone_filter.as_ref().map(watch).transpose()?)
    }

    /// Never displaces another program. At tc ours runs ahead of the others, and hands on what it
    /// does not drop. XDP takes one program, so the kernel refuses ours if it has one.
    pub fn attach(&self, link: &Link) -> anyhow::Result<Attachment> {
        let at = |hook| bpf::attach(&self.entry, link.index, hook).map(Hold::Descriptor);
        let (kind, hold) = match self.hook {
            Hook::Tcx => (EarlyDropKind::Tcx, at(bpf::Hook::TcxIngress)?),
            Hook::Tc => (
                EarlyDropKind::Tc,
                Hold::Filter(TcFilter::attach(&self.entry, link.index)?),
            ),
            Hook::Xdp => match at(bpf::Hook::XdpDriver) {
                Ok(hold) => (EarlyDropKind::XdpDriver, hold),
                Err(_) => (EarlyDropKind::XdpGeneric, at(bpf::Hook::XdpGeneric)?),
            },
        };
        let mut attachment = Attachment {
            kind,
            hold,
            index: link.index,
            mac: None,
            macs: self.macs.clone(),
        };
        attachment.follow(link);
        Ok(attachment)
    }

    #[cfg(test)]
    pub fn drops_frame(&self, frame: &[u8]) -> bool {
        const TC_ACT_SHOT: u32 = 2;
        bpf::run_on_frame(&self.entry, &mut frame.to_vec(), 0).unwrap() == TC_ACT_SHOT
    }
}

/// The program is on a link for as long as this lives.
pub struct Attachment {
    kind: EarlyDropKind,
    hold: Hold,
    index: u32,
    mac: Option<[u8; 6]>,
    macs: Macs,
}

enum Hold {
    Descriptor(#[expect(dead_code, reason = "closing it detaches the program")] OwnedFd),
    Filter(TcFilter),
}

impl Attachment {
    pub fn kind(&self) -> EarlyDropKind {
        self.kind
    }

    /// Another program can take a classic filter's place.
    pub fn is_lost(&self) -> bool {
        matches!(&self.hold, Hold::Filter(filter) if filter.is_lost())
    }

    /// XDP runs before the kernel has decided whether a frame is for this host, so it must be
    /// told the link's hardware address.
    pub fn follow(&mut self, link: &Link) {
        if self.mac != link.hardware_address {
            self.set_mac(link.hardware_address);
        }
    }

    fn set_mac(&mut self, mac: Option<[u8; 6]>) {
        let mut macs = self.macs.lock().unwrap_or_else(PoisonError::into_inner);
        _ = macs.remove(&self.index);
        self.mac = mac.filter(|mac| macs.insert(self.index, mac, 0).is_ok());
    }
}

impl Drop for Attachment {
    fn drop(&mut self) {
        self.set_mac(None);
    }
}

/// The kernel's BTF takes some 20 MB while it is read. Once glibc has freed a block that large, it
/// keeps such blocks for good, unless it has been given a fixed threshold.
fn releasing_memory<T>(work: impl FnOnce() -> T) -> T {
    #[cfg(target_env = "gnu")]
    // SAFETY: it takes the allocator's lock, and changes only where later blocks come from.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 1 << 20);
    }
    let outcome = work();
    #[cfg(target_env = "gnu")]
    // SAFETY: it takes the allocator's locks, and gives back only memory that is free.
    unsafe {
        libc::malloc_trim(0);
    }
    outcome
}
