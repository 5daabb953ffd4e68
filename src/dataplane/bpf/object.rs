//! A compiled object: its maps in the kernel, and its programs ready to be loaded.

use std::collections::HashMap;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use anyhow::{Context, anyhow};
use aya::maps::{Map, MapData, MapError};
use aya_obj::btf::BtfFeatures;
use aya_obj::generated::{BPF_PSEUDO_KFUNC_CALL, bpf_insn};

use super::KernelFunctions;
use super::syscall::{self, ProgramKind, ProgramSource};

/// No helper has this number. A call to the one N above it stands for the Nth kernel function.
const FIRST_KERNEL_FUNCTION: i32 = 0x51c_0001;

#[derive(Debug, thiserror::Error)]
pub enum LoadError {
    #[error("this process may not use BPF (grant it CAP_BPF)")]
    NoPrivilege,
    #[error(
        "SELinux or another security module forbids this process to use BPF (in a pod, set \
         securityContext.seLinuxOptions.type to spc_t)"
    )]
    Forbidden,
    #[error("the kernel's verifier refuses the program ({0})")]
    Unverifiable(String),
    #[error("the program does not load ({0:#})")]
    Other(anyhow::Error),
}

impl LoadError {
    pub fn is_passing(&self) -> bool {
        let passing = [libc::ENOMEM, libc::EAGAIN, libc::EMFILE, libc::ENFILE];
        matches!(self, Self::Other(error) if errno(error).is_some_and(|it| passing.contains(&it)))
    }
}

impl From<anyhow::Error> for LoadError {
    fn from(error: anyhow::Error) -> Self {
        match errno(&error) {
            Some(libc::EPERM) => Self::NoPrivilege,
            Some(libc::EACCES) => Self::Forbidden,
            _ => Self::Other(error),
        }
    }
}

fn errno(error: &anyhow::Error) -> Option<i32> {
    let mut causes = error.chain();
    causes.find_map(|cause| cause.downcast_ref::<io::Error>()?.raw_os_error())
}

pub struct Object {
    parsed: aya_obj::Object,
    btf: OwnedFd,
    maps: HashMap<String, MapData>,
}

impl Object {
    /// Creates the maps. All programs must be loaded before any map is taken.
    pub fn new(elf: &[u8]) -> anyhow::Result<Self> {
        // The parser reads the file's headers in place, so they must be aligned.
        let mut parsed = aya_obj::Object::parse(&Vec::from(elf))?;
        // Every kernel that can run the daemon has the first three, and no program needs more.
        let features = BtfFeatures::new(true, true, true, false, false, false, false, false);
        let btf = parsed.fixup_and_sanitize_btf(&features)?;
        let btf = syscall::load_btf(&btf.context("it has no BTF")?.to_bytes());
        let btf = btf.context("cannot load its BTF")?;

        let definitions = std::mem::take(&mut parsed.maps);
        let mut maps = HashMap::new();
        for (name, definition) in &definitions {
            let map = MapData::create(definition.clone(), name, Some(btf.as_fd()))?;
            if !definition.data().is_empty() {
                // SAFETY: a section of variables is an array whose one value is that data.
                unsafe { syscall::set_first_entry(map.fd().as_fd(), definition.data()) }?;
            }
            maps.insert(name.clone(), map);
        }
        let sections = parsed.functions.keys().map(|(section, _)| *section);
        let sections = sections.collect();
        let created = definitions.iter().map(|(name, definition)| {
            let descriptor = maps[name].fd().as_fd().as_raw_fd();
            (name.as_str(), descriptor, definition)
        });
        parsed.relocate_maps(created, &sections)?;
        parsed.relocate_calls(&sections)?;
        Ok(Self { parsed, btf, maps })
    }

    /// Without `functions`, each call of a kernel function yields zero.
    pub fn load(
        &self,
        name: &str,
        kind: ProgramKind,
        functions: Option<&KernelFunctions>,
    ) -> Result<OwnedFd, LoadError> {
        let program = self.parsed.programs.get(name);
        let function = program.and_then(|it| self.parsed.functions.get(&it.function_key()));
        let mut function = function.context("a program is missing")?.clone();
        for instruction in &mut function.instructions {
            aim_call(instruction, functions);
        }
        let source = ProgramSource {
            kind,
            function: &function,
            license: &self.parsed.license,
            btf: self.btf.as_fd(),
            module: functions.and_then(KernelFunctions::module),
        };
        syscall::load_program(&source, &mut []).map_err(|error| explain(error, &source))
    }

    /// Puts a program in the first place of an array of programs. It stays there for as long as
    /// the returned map is open.
    pub fn fill_program_array(&mut self, name: &str, program: impl AsFd) -> anyhow::Result<Map> {
        let map = self.take_any_map(name)?;
        let Map::ProgramArray(array) = &map else {
            anyhow::bail!("{name} is no array of programs");
        };
        let program = program.as_fd().as_raw_fd().to_ne_bytes();
        // SAFETY: the values of such an array are descriptors.
        unsafe { syscall::set_first_entry(array.fd().as_fd(), &program) }?;
        Ok(map)
    }

    pub fn take_map<M: TryFrom<Map, Error = MapError>>(&mut self, name: &str) -> anyhow::Result<M> {
        let map = self.take_any_map(name)?.try_into();
        map.with_context(|| format!("cannot use the map {name}"))
    }

    fn take_any_map(&mut self, name: &str) -> anyhow::Result<Map> {
        let map = self.maps.remove(name);
        Ok(Map::from_map_data(
            map.with_context(|| format!("the map {name} is missing"))?,
        )?)
    }
}

fn aim_call(instruction: &mut bpf_insn, functions: Option<&KernelFunctions>) {
    const CALL: u8 = 0x85;
    const MOVE_TO_REGISTER: u8 = 0xb7;
    let calls_helper = instruction.code == CALL && instruction.src_reg() == 0;
    if !calls_helper || instruction.imm < FIRST_KERNEL_FUNCTION {
        return;
    }
    let index = (instruction.imm - FIRST_KERNEL_FUNCTION) as usize;
    match functions {
        Some(functions) => {
            instruction.set_src_reg(BPF_PSEUDO_KFUNC_CALL as u8);
            instruction.imm = functions.ids[index].cast_signed();
            instruction.off = functions.module().is_some().into();
        }
        None => (instruction.code, instruction.imm) = (MOVE_TO_REGISTER, 0),
    }
}

/// The verifier and a security module both refuse with `EACCES`, but only the verifier says why.
fn explain(error: io::Error, source: &ProgramSource) -> LoadError {
    const LOG_BYTES: usize = 16 << 20;
    if let Some(libc::EACCES | libc::EINVAL | libc::E2BIG | libc::EFAULT) = error.raw_os_error() {
        let mut log = vec![0; LOG_BYTES];
        _ = syscall::load_program(source, &mut log);
        let log = std::ffi::CStr::from_bytes_until_nul(&log).unwrap_or_default();
        let log = log.to_string_lossy();
        // The last line holds statistics.
        if let Some(reason) = log.lines().rfind(|line| !line.starts_with("processed ")) {
            return LoadError::Unverifiable(reason.into());
        }
    }
    anyhow!(error).into()
}
