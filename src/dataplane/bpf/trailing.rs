//! A program that packets can do without. It runs behind the programs that are on a link, and so
//! sees only what they let pass.

use std::io;
use std::os::fd::OwnedFd;

use aya::maps::Map;

use super::object::{LoadError, Object};
use super::syscall::{self, Hook, ProgramKind};
use super::tc_filter::{Trailer, TrailingFilter};

pub struct TrailingProgram {
    trailer: Trailer,
    for_tcx: OwnedFd,
    for_classic_filter: OwnedFd,
    /// A classic filter does its work only while this is open.
    _while_alive: Map,
}

/// The program is on a link for as long as this lives.
#[expect(dead_code, reason = "dropping either detaches the program")]
pub enum Attachment {
    Tcx(OwnedFd),
    Classic(TrailingFilter),
}

impl TrailingProgram {
    pub fn load(object: &mut Object, trailer: Trailer) -> Result<Self, LoadError> {
        let (for_tcx, for_classic_filter) = match trailer {
            Trailer::Cookies => ("sluice_cookies", "sluice_tc_syn"),
            Trailer::FastPath => ("sluice_fast", "sluice_tc_fast"),
        };
        let for_tcx = object.load(for_tcx, ProgramKind::Classifier, None)?;
        Ok(Self {
            trailer,
            for_classic_filter: object.load(for_classic_filter, ProgramKind::Classifier, None)?,
            _while_alive: object.fill_program_array("while_alive", &for_tcx)?,
            for_tcx,
        })
    }

    pub fn attach(&self, link_index: u32, is_classic: bool) -> io::Result<Attachment> {
        if is_classic || !syscall::has_tcx() {
            return TrailingFilter::attach(&self.for_classic_filter, link_index, self.trailer)
                .map(Attachment::Classic);
        }
        syscall::attach(&self.for_tcx, link_index, Hook::TcxIngressLast).map(Attachment::Tcx)
    }

    #[cfg(test)]
    pub fn descriptor(&self) -> &OwnedFd {
        &self.for_tcx
    }
}
