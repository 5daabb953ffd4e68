//! Loads the BPF program on a thread, since the verifier is slower than a round may be.

use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use super::bpf::{Hook, Program};
use super::retry::Retry;
use crate::dataplane::bpf::{ConntrackModule, LoadError};

pub const POLL_PERIOD: Duration = Duration::from_millis(20);

pub struct Loader {
    module: Option<ConntrackModule>,
    stage: Stage,
    retry: Retry,
}

enum Stage {
    Idle,
    Loading(JoinHandle<Result<Program, LoadError>>),
    /// It has loaded, or never will.
    Finished,
}

impl Loader {
    pub fn new(module: Option<ConntrackModule>) -> Self {
        Self {
            module,
            stage: Stage::Idle,
            retry: Retry::default(),
        }
    }

    pub fn start(&mut self, hook: Hook, now: Instant) {
        if !matches!(self.stage, Stage::Idle) || !self.retry.is_due(now) {
            return;
        }
        let thread = std::thread::Builder::new().name("bpf-load".into());
        let module = self.module.clone();
        match thread.spawn(move || Program::load(hook, module.as_ref())) {
            Ok(thread) => self.stage = Stage::Loading(thread),
            Err(_) => _ = self.retry.failed(now),
        }
    }

    /// Links wait for the first attempt, so that they do not get the nftables hook for a moment.
    pub fn is_on_first_attempt(&self) -> bool {
        matches!(self.stage, Stage::Loading(_)) && self.retry.at().is_none()
    }

    /// Returns the program, or the first failure, once.
    pub fn poll(&mut self, now: Instant) -> Option<Result<Program, LoadError>> {
        let outcome = match std::mem::replace(&mut self.stage, Stage::Finished) {
            Stage::Loading(thread) if thread.is_finished() => thread.join(),
            other => {
                self.stage = other;
                return None;
            }
        };
        let panicked = |_| Err(anyhow::anyhow!("the loader panicked").into());
        match outcome.unwrap_or_else(panicked) {
            Ok(program) => Some(Ok(program)),
            Err(error) => {
                if error.is_passing() {
                    self.stage = Stage::Idle;
                }
                self.retry.failed(now).then_some(Err(error))
            }
        }
    }

    pub fn next_poll(&self, now: Instant) -> Option<Instant> {
        match self.stage {
            Stage::Idle => self.retry.at(),
            Stage::Loading(_) => Some(now + POLL_PERIOD),
            Stage::Finished => None,
        }
    }
}
