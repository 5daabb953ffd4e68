//! Feeds the driver, and wakes it when it has work.

use std::future::pending;
use std::time::{Duration, Instant};

use anyhow::Context;
use futures_util::future::OptionFuture;
use sd_notify::NotifyState;
use tokio::sync::{mpsc, watch};

use super::driver::{Driver, Outcome};
use crate::host::Host;
use crate::model::Change;
use crate::observe::{Question, Totals};

/// How many queued messages one round takes in, so that a flood of them cannot starve commits.
const MOST_MESSAGES: usize = 64;
/// How long after a list, a load or a status request its memory goes back to the system.
const TRIM_AFTER: Duration = Duration::from_secs(1);

pub struct Inputs {
    pub changes: mpsc::Receiver<Vec<Change>>,
    pub host: watch::Receiver<Host>,
    pub outcomes: mpsc::Receiver<Outcome>,
    pub questions: mpsc::Receiver<Question>,
}

/// Commits block the calling thread, so this must not share it with other tasks. It ends only
/// with an error. `on_serving` is called once the first lists are in the kernel.
pub async fn run(
    mut driver: Driver,
    mut inputs: Inputs,
    on_serving: impl FnOnce(Totals),
) -> anyhow::Result<()> {
    let mut on_serving = Some(on_serving);
    let mut watchdog = sd_notify::watchdog_enabled().map(|limit| tokio::time::interval(limit / 3));
    let mut trim_at = None;
    let mut messages = Vec::new();
    loop {
        let mut bulky = !driver.reconciler.is_loaded() && on_serving.is_none();
        tokio::select! {
            // Whatever has arrived is taken in before the next round, so that it can go first.
            biased;
            Some(outcome) = inputs.outcomes.recv() => driver.handle_outcome(outcome),
            changed = inputs.host.changed() => {
                changed.context("the watch on links and addresses has stopped")?;
                let host = inputs.host.borrow_and_update().clone();
                driver.handle_host(host);
            }
            Some(_) = OptionFuture::from(watchdog.as_mut().map(|it| it.tick())) => {
                _ = sd_notify::notify(&[NotifyState::Watchdog]);
            }
            count = inputs.changes.recv_many(&mut messages, MOST_MESSAGES) => {
                anyhow::ensure!(count > 0, "the source of Services has stopped");
            }
            Some(question) = inputs.questions.recv() => {
                bulky = true;
                question(&driver);
            }
            () = until(trim_at) => {
                trim_at = None;
                return_free_memory();
            }
            () = until(driver.deadline(Instant::now())) => {}
        }
        // No kind of input may starve another, however fast it comes.
        messages.extend(std::iter::from_fn(|| inputs.changes.try_recv().ok()).take(MOST_MESSAGES));
        for change in messages.drain(..).flatten() {
            bulky |= matches!(change, Change::ListEnds(_));
            driver.reconciler.handle_change(change, Instant::now());
        }
        driver.step()?;
        if let Ok(question) = inputs.questions.try_recv() {
            question(&driver);
        }
        if let Some(on_serving) = on_serving.take_if(|_| driver.followers.is_serving()) {
            bulky = true;
            on_serving(driver.followers.totals());
        }
        if bulky {
            trim_at = Some(Instant::now() + TRIM_AFTER);
        }
        // A loop that is always busy would otherwise never see a signal.
        tokio::task::consume_budget().await;
    }
}

async fn until(deadline: Option<Instant>) {
    match deadline {
        // A timer would round the wait up to a millisecond.
        Some(deadline) if deadline <= Instant::now() => {}
        Some(deadline) => tokio::time::sleep_until(deadline.into()).await,
        None => pending().await,
    }
}

/// glibc keeps freed pages that lie below a live allocation until it is asked.
pub fn return_free_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it takes no pointer, and locks the heap itself.
    unsafe {
        libc::malloc_trim(0);
    }
}
