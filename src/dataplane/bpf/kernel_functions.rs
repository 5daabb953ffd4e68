//! Finds conntrack's functions for BPF, in the kernel itself or in its module.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use aya_obj::btf::{Btf, BtfKind};

use super::syscall;
use crate::netlink::conntrack::Conntrack;
use crate::wire::word;

const MODULE: &str = "nf_conntrack";
const BTF_FOLDER: &str = "/sys/kernel/btf";

/// What a program needs to call into conntrack where that is a module. Opening it takes
/// CAP_SYS_ADMIN, but using it does not.
#[derive(Debug, Clone)]
pub struct ConntrackModule(Arc<OwnedFd>);

impl ConntrackModule {
    /// `None` without the capability, or if conntrack is no module or has no BTF.
    pub fn open() -> Option<Self> {
        // This has the kernel load the module.
        Conntrack::open().ok()?;
        syscall::open_module_btf(MODULE).map(|btf| Self(Arc::new(btf)))
    }

    /// Whether the module has this function, which can be told without any privilege.
    pub fn has_function(name: &str) -> bool {
        let btf = read_btf(MODULE).unwrap_or_default();
        memchr::memmem::find(&btf, name.as_bytes()).is_some()
    }
}

/// The ids by which a program calls some functions.
pub struct KernelFunctions {
    pub(super) ids: Vec<u32>,
    module: Option<ConntrackModule>,
}

impl KernelFunctions {
    /// `None` unless the kernel has them all.
    pub fn find(names: &[&str], module: Option<&ConntrackModule>) -> Option<Self> {
        let mut bytes = read_btf("vmlinux")?;
        if module.is_some() {
            bytes = joined(&bytes, &read_btf(MODULE)?)?;
        }
        let btf = Btf::parse(&bytes, Default::default()).ok()?;
        let id = |name: &&str| btf.id_by_type_name_kind(name, BtfKind::Func).ok();
        Some(Self {
            ids: names.iter().map(id).collect::<Option<_>>()?,
            module: module.cloned(),
        })
    }

    pub(super) fn module(&self) -> Option<BorrowedFd<'_>> {
        self.module.as_ref().map(|module| module.0.as_fd())
    }
}

fn read_btf(name: &str) -> Option<Vec<u8>> {
    std::fs::read(format!("{BTF_FOLDER}/{name}")).ok()
}

/// A module's types and strings are numbered on from the kernel's, so the two read as one BTF.
fn joined(kernel: &[u8], module: &[u8]) -> Option<Vec<u8>> {
    /// The magic number, the version and the flags.
    const PREAMBLE: usize = 4;
    const HEADER: u32 = 24;
    let (kernel_types, kernel_strings) = sections(kernel)?;
    let (module_types, module_strings) = sections(module)?;
    let types = (kernel_types.len() + module_types.len()) as u32;
    let strings = (kernel_strings.len() + module_strings.len()) as u32;
    let header = [HEADER, 0, types, types, strings].map(u32::to_ne_bytes);
    let parts = [
        &kernel[..PREAMBLE],
        header.as_flattened(),
        kernel_types,
        module_types,
        kernel_strings,
        module_strings,
    ];
    Some(parts.concat())
}

/// The types and the strings. `struct btf_header` gives its own length, and then the offset and
/// the length of each.
fn sections(btf: &[u8]) -> Option<(&[u8], &[u8])> {
    let field = |at: usize| Some(word(btf, at)? as usize);
    let section = |at: usize| btf.get(field(4)? + field(at)?..)?.get(..field(at + 4)?);
    Some((section(8)?, section(16)?))
}
