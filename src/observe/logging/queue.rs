//! Stands between the daemon and standard error, whose reader may be slow or may have stopped.
//!
//! `tracing-appender` is not used: it bounds lines rather than bytes, and keeps no room for warnings.

use std::io::{self, Write};

use parking_lot::{Condvar, Mutex};

/// How many bytes may wait. Lines below the level of a warning may fill only half of it.
const CAPACITY: usize = 2 << 20;

pub struct Queue {
    state: Mutex<State>,
    changed: Condvar,
}

struct State {
    /// Whether lines are queued. If not, whoever logs one writes it too.
    open: bool,
    waiting: Vec<u8>,
    writing: bool,
    dropped: u64,
}

impl Queue {
    pub const fn new() -> Self {
        Self {
            state: Mutex::new(State {
                open: false,
                waiting: Vec::new(),
                writing: false,
                dropped: 0,
            }),
            changed: Condvar::new(),
        }
    }

    pub fn open(&self) {
        self.state.lock().open = true;
    }

    /// Queues the line, or drops it if there is no room. False if the queue is not open.
    pub fn offer(&self, line: &[u8], important: bool) -> bool {
        let mut state = self.state.lock();
        if !state.open {
            return false;
        }
        let room = if important { CAPACITY } else { CAPACITY / 2 };
        if state.waiting.len() + line.len() <= room {
            state.waiting.extend_from_slice(line);
            self.changed.notify_all();
        } else {
            state.dropped += 1;
        }
        true
    }

    pub fn dropped(&self) -> u64 {
        self.state.lock().dropped
    }

    /// Waits for lines, and writes all that there are. They count as dropped if that fails.
    pub fn write_to(&self, out: &mut impl Write) -> io::Result<()> {
        let mut state = self.state.lock();
        self.changed
            .wait_while(&mut state, |it| it.waiting.is_empty());
        state.writing = true;
        let lines = std::mem::take(&mut state.waiting);
        drop(state);

        let outcome = out.write_all(&lines);
        let mut state = self.state.lock();
        state.writing = false;
        if outcome.is_err() {
            state.dropped += memchr::memchr_iter(b'\n', &lines).count() as u64;
        }
        self.changed.notify_all();
        outcome
    }

    /// Takes no more lines, and waits until those that it has are written.
    pub fn close(&self) {
        let mut state = self.state.lock();
        state.open = false;
        self.changed
            .wait_while(&mut state, |it| it.writing || !it.waiting.is_empty());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_of_lines_is_dropped_and_counted_and_leaves_room_for_warnings() {
        let queue = Queue::new();
        queue.open();
        let line = [b'.'; 1024];
        let fitting = CAPACITY / 2 / line.len();
        (0..fitting + 7).for_each(|_| assert!(queue.offer(&line, false)));
        queue.offer(b"warning\n", true);
        assert_eq!(queue.dropped(), 7);

        let mut written = Vec::new();
        queue.write_to(&mut written).unwrap();
        assert_eq!(&written[fitting * line.len()..], b"warning\n");
        queue.close();
        assert!(!queue.offer(&line, true));
    }
}
