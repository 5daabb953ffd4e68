//! The commands of the `bpf` system call that aya does not offer. It cannot load a program that
//! calls into a module, and attaches only programs that it has loaded.
//!
//! Each struct is the start of the command's member of `union bpf_attr`, in `linux/bpf.h`.

use std::ffi::CStr;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use aya::programs::{ProgramError, SchedClassifier, TcAttachType};
use aya_obj::Function;
use aya_obj::generated::{
    BPF_F_BEFORE, BPF_F_XDP_HAS_FRAGS, XDP_FLAGS_DRV_MODE, XDP_FLAGS_SKB_MODE, bpf_attach_type,
    bpf_cmd, bpf_prog_type,
};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ProgramKind {
    /// For tcx, or a classic tc filter.
    Classifier,
    Xdp,
    SocketFilter,
}

/// The hooks at which a program stays only for as long as a descriptor is open.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Hook {
    /// Ahead of the programs that are there.
    TcxIngress,
    /// Behind them.
    TcxIngressLast,
    XdpDriver,
    XdpGeneric,
}

/// # Safety
///
/// Each pointer that the command defines in `attributes` must lead to as much memory as it says.
unsafe fn bpf<T>(command: bpf_cmd, attributes: &mut T) -> io::Result<i32> {
    let (command, size) = (command as u32, size_of::<T>());
    // SAFETY: `attributes` has `size` bytes, and the caller answers for what they point to.
    let result = unsafe { libc::syscall(libc::SYS_bpf, command, &raw mut *attributes, size) };
    Ok(nix::Error::result(result)? as i32)
}

/// # Safety
///
/// As for [`bpf`], and the command must be one that returns a new descriptor.
unsafe fn open<T>(command: bpf_cmd, attributes: &mut T) -> io::Result<OwnedFd> {
    // SAFETY: the caller answers for the attributes, and nothing else owns a new descriptor.
    unsafe { Ok(OwnedFd::from_raw_fd(bpf(command, attributes)?)) }
}

/// The kernel wants no pointer to an empty buffer.
fn address<T>(buffer: *const [T]) -> u64 {
    match buffer.is_empty() {
        true => 0,
        false => buffer.expose_provenance() as u64,
    }
}

fn number(descriptor: BorrowedFd) -> u32 {
    descriptor.as_raw_fd().cast_unsigned()
}

pub fn load_btf(btf: &[u8]) -> io::Result<OwnedFd> {
    #[repr(C)]
    struct Attributes {
        btf: u64,
        log: u64,
        btf_size: u32,
        log_size: u32,
    }
    let mut attributes = Attributes {
        btf: address(btf),
        log: 0,
        btf_size: btf.len() as u32,
        log_size: 0,
    };
    // SAFETY: the one pointer is to `btf`, with its length.
    unsafe { open(bpf_cmd::BPF_BTF_LOAD, &mut attributes) }
}

pub struct ProgramSource<'a> {
    pub kind: ProgramKind,
    pub function: &'a Function,
    pub license: &'a CStr,
    pub btf: BorrowedFd<'a>,
    /// The BTF of the module that a call with the offset 1 goes into.
    pub module: Option<BorrowedFd<'a>>,
}

/// The verifier writes its account to `log`, unless that is empty.
pub fn load_program(source: &ProgramSource, log: &mut [u8]) -> io::Result<OwnedFd> {
    #[derive(Default)]
    #[repr(C)]
    struct Attributes {
        program_type: u32,
        instruction_count: u32,
        instructions: u64,
        license: u64,
        log_level: u32,
        log_size: u32,
        log: u64,
        kernel_version: u32,
        flags: u32,
        name: [u8; 16],
        link_index: u32,
        attach_type: u32,
        btf: u32,
        function_info_size: u32,
        function_info: u64,
        function_info_count: u32,
        unused: [u32; 7],
        descriptors: u64,
    }
    let function = source.function;
    let (program_type, attach_type, flags) = match source.kind {
        ProgramKind::Classifier => (bpf_prog_type::BPF_PROG_TYPE_SCHED_CLS, 0, 0),
        ProgramKind::SocketFilter => (bpf_prog_type::BPF_PROG_TYPE_SOCKET_FILTER, 0, 0),
        ProgramKind::Xdp => (
            bpf_prog_type::BPF_PROG_TYPE_XDP,
            bpf_attach_type::BPF_XDP as u32,
            BPF_F_XDP_HAS_FRAGS,
        ),
    };
    let function_info = function.func_info.func_info_bytes();
    let descriptors = Vec::from_iter(source.module.iter().flat_map(|it| [0, number(*it)]));
    let mut attributes = Attributes {
        program_type: program_type as u32,
        instruction_count: function.instructions.len() as u32,
        instructions: address(&function.instructions[..]),
        license: address(source.license.to_bytes_with_nul()),
        log_level: (!log.is_empty()).into(),
        log_size: log.len() as u32,
        log: address(&raw mut *log),
        flags,
        attach_type,
        btf: number(source.btf),
        function_info_size: function.func_info_rec_size as u32,
        function_info: address(&function_info[..]),
        function_info_count: function.func_info.len() as u32,
        descriptors: address(&descriptors[..]),
        ..Attributes::default()
    };
    // The last byte stays zero.
    for (slot, byte) in attributes.name[..15].iter_mut().zip(function.name.bytes()) {
        *slot = byte;
    }
    // SAFETY: each pointer is to a buffer that outlives the call, with that buffer's own length.
    unsafe { open(bpf_cmd::BPF_PROG_LOAD, &mut attributes) }
}

/// # Safety
///
/// `value` must have the size of the array's values.
pub unsafe fn set_first_entry(array: BorrowedFd, value: &[u8]) -> io::Result<()> {
    let (key, any) = ([0_u32], 0);
    let mut attributes = [number(array).into(), address(&key), address(value), any];
    // SAFETY: an array's key is a `u32`, and the caller answers for the value.
    unsafe { bpf(bpf_cmd::BPF_MAP_UPDATE_ELEM, &mut attributes) }.map(drop)
}

/// Linux has it from 6.6 on, and some vendors have added it to older kernels.
pub fn has_tcx() -> bool {
    let outcome = SchedClassifier::query_tcx("lo", TcAttachType::Ingress);
    !matches!(outcome, Err(ProgramError::SyscallError(error))
        if error.io_error.raw_os_error() == Some(libc::EINVAL))
}

/// The ids of the programs at a link's tcx hooks, in both directions.
pub fn tcx_programs(link_index: u32) -> io::Result<Vec<u32>> {
    /// A hook holds no more.
    const MOST_PROGRAMS: usize = 64;
    #[derive(Default)]
    #[repr(C)]
    struct Attributes {
        link_index: u32,
        attach_type: u32,
        flags: [u32; 2],
        ids: u64,
        count: u32,
        /// The kernel writes a revision into the last of these.
        rest: [u32; 9],
    }
    let mut all = Vec::new();
    for hook in [
        bpf_attach_type::BPF_TCX_INGRESS,
        bpf_attach_type::BPF_TCX_EGRESS,
    ] {
        let mut ids = [0_u32; MOST_PROGRAMS];
        let mut attributes = Attributes {
            link_index,
            attach_type: hook as u32,
            ids: address(&raw mut ids),
            count: MOST_PROGRAMS as u32,
            ..Attributes::default()
        };
        // SAFETY: the one pointer is to `ids`, with its length.
        unsafe { bpf(bpf_cmd::BPF_PROG_QUERY, &mut attributes) }?;
        all.extend(ids.into_iter().take(attributes.count as usize));
    }
    Ok(all)
}

/// Never displaces another program. Ours goes when the returned descriptor closes.
pub fn attach(program: impl AsFd, link_index: u32, hook: Hook) -> io::Result<OwnedFd> {
    let (attach_type, flags) = match hook {
        Hook::TcxIngress => (bpf_attach_type::BPF_TCX_INGRESS, BPF_F_BEFORE),
        Hook::TcxIngressLast => (bpf_attach_type::BPF_TCX_INGRESS, 0),
        Hook::XdpDriver => (bpf_attach_type::BPF_XDP, XDP_FLAGS_DRV_MODE),
        Hook::XdpGeneric => (bpf_attach_type::BPF_XDP, XDP_FLAGS_SKB_MODE),
    };
    let mut attributes = [
        number(program.as_fd()),
        link_index,
        attach_type as u32,
        flags,
    ];
    // SAFETY: the attributes hold no pointer.
    unsafe { open(bpf_cmd::BPF_LINK_CREATE, &mut attributes) }
}

/// Opens the BTF of a loaded module, which takes CAP_SYS_ADMIN.
pub fn open_module_btf(module: &str) -> Option<OwnedFd> {
    let next_id = |&id: &u32| {
        let mut attributes = [id, 0];
        // SAFETY: the attributes hold no pointer.
        unsafe { bpf(bpf_cmd::BPF_BTF_GET_NEXT_ID, &mut attributes) }.ok()?;
        Some(attributes[1])
    };
    let ids = std::iter::successors(next_id(&0), next_id);
    // SAFETY: the attributes hold no pointer.
    let by_id = |id| unsafe { open(bpf_cmd::BPF_BTF_GET_FD_BY_ID, &mut [id]) }.ok();
    ids.filter_map(by_id)
        .find(|btf| module_of(btf.as_fd()).is_some_and(|name| name == module))
}

/// Only the BTF of the kernel and of its modules has a name.
fn module_of(btf: BorrowedFd) -> Option<String> {
    /// `struct bpf_btf_info`.
    #[repr(C)]
    struct Info {
        unused: [u64; 2],
        name: u64,
        name_size: u32,
        is_kernels: u32,
    }
    #[repr(C)]
    struct Attributes {
        descriptor: u32,
        info_size: u32,
        info: *mut Info,
    }
    let mut name = [0_u8; 64];
    let mut info = Info {
        unused: [0; 2],
        name_size: name.len() as u32,
        name: address(&raw mut name),
        is_kernels: 0,
    };
    let mut attributes = Attributes {
        descriptor: number(btf),
        info_size: size_of::<Info>() as u32,
        info: &raw mut info,
    };
    // SAFETY: the pointers are to `info` and `name`, each with its own size.
    unsafe { bpf(bpf_cmd::BPF_OBJ_GET_INFO_BY_FD, &mut attributes) }.ok()?;
    Some(
        CStr::from_bytes_until_nul(&name)
            .ok()?
            .to_str()
            .ok()?
            .into(),
    )
}

/// Gives the program's verdict, and leaves the frame as the program has.
#[cfg(test)]
pub fn run_on_frame(program: impl AsFd, frame: &mut [u8], flags: u32) -> io::Result<u32> {
    #[derive(Default)]
    #[repr(C)]
    struct Attributes {
        program: u32,
        verdict: u32,
        frame_size: u32,
        output_size: u32,
        frame: u64,
        output: u64,
        unused: [u64; 4],
        flags: u64,
    }
    let (size, frame) = (frame.len() as u32, address(&raw mut *frame));
    let mut attributes = Attributes {
        program: number(program.as_fd()),
        frame_size: size,
        output_size: size,
        frame,
        output: frame,
        flags: flags.into(),
        ..Attributes::default()
    };
    // SAFETY: both pointers are to the frame, with its length.
    unsafe { bpf(bpf_cmd::BPF_PROG_TEST_RUN, &mut attributes) }?;
    Ok(attributes.verdict)
}
