//! The BPF program that answers SYNs, and its map. Its source is `bpf/syn_cookies.c`.

use aya::maps::{MapData, PerCpuHashMap, PerCpuValues};

use super::census::CensusTaker;
use crate::dataplane::bpf::{Frontend, LoadError, Object, Trailer, TrailingProgram, plain_data};
use crate::model::FrontendKey;

const OBJECT: &[u8] = include_bytes!("../../../bpf/syn_cookies.o");

/// `struct answer`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[repr(C)]
pub struct Answer {
    sent: u64,
    largest_segment: u16,
    window_scale: u16,
    first_census: u32,
}

plain_data!(Answer: 16);

impl Answer {
    pub fn new(largest_segment: u16, window_scale: u8) -> Self {
        Self {
            sent: 0,
            largest_segment,
            window_scale: window_scale.into(),
            first_census: 0,
        }
    }
}

pub struct Program {
    pub code: TrailingProgram,
    answers: PerCpuHashMap<MapData, Frontend, Answer>,
    cpus: usize,
    pub census: CensusTaker,
}

impl Program {
    pub fn load() -> Result<Self, LoadError> {
        let mut object = Object::new(OBJECT)?;
        Ok(Self {
            code: TrailingProgram::load(&mut object, Trailer::Cookies)?,
            answers: object.take_map("answers")?,
            census: CensusTaker::start(object.take_map("census")?).map_err(anyhow::Error::from)?,
            cpus: aya::util::nr_cpus().map_err(|(_, error)| anyhow::Error::from(error))?,
        })
    }

    /// False if there is no room for it. It takes effect with the next census that is ordered.
    pub fn insert(&mut self, dialled: FrontendKey, mut answer: Answer) -> bool {
        answer.first_census = self.census.next_number();
        let values = PerCpuValues::try_from(vec![answer; self.cpus]);
        values.is_ok_and(|it| (self.answers.insert(Frontend::from(dialled), it, 0)).is_ok())
    }

    pub fn remove(&mut self, dialled: FrontendKey) {
        _ = self.answers.remove(&dialled.into());
    }

    /// How many cookies it has sent since it was inserted.
    pub fn sent(&self, dialled: FrontendKey) -> u64 {
        let values = self.answers.get(&dialled.into(), 0);
        values.map_or(0, |values| values.iter().map(|it| it.sent).sum())
    }
}
