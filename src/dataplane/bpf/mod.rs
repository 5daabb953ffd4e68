//! Loads BPF programs and attaches them to links. Knows nothing of what they do.

mod frontend;
mod kernel_functions;
mod object;
mod syscall;
mod tc_filter;
mod trailing;

pub(crate) use frontend::plain_data;
pub use frontend::{Frontend, address, address_bytes, family_number};
pub use kernel_functions::{ConntrackModule, KernelFunctions};
pub use object::{LoadError, Object};
#[cfg(test)]
pub use syscall::run_on_frame;
pub use syscall::{Hook, ProgramKind, attach, has_tcx, tcx_programs};
pub use tc_filter::{TcFilter, Trailer, is_anothers_filter, remove_tc_filters};
pub use trailing::{Attachment, TrailingProgram};
