//! The thread that reads which handshakes the rules have noted, and asks conntrack about each.

use std::io;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use foldhash::HashMap;

use crate::model::Family;
use crate::netlink::conntrack::{Conntrack, Flow};
use crate::netlink::nft::Nftables;
use crate::steering::{Answer, Sample};
use crate::table::NotedHandshake;
use crate::wire::nft::Table;

const PERIOD: Duration = Duration::from_millis(100);
/// A handshake is noted just before it gets its entry, and its age is known to a kernel tick.
const YOUNGEST: Duration = Duration::from_millis(10);
/// From this age on a handshake is looked at only now and then.
const OLD: Duration = Duration::from_secs(1);
const LOOK_AT_OLD_EVERY: Duration = Duration::from_millis(500);
const OLDEST: Duration = Duration::from_secs(3);
const RETRY_PAUSE: Duration = Duration::from_secs(10);

struct Followed {
    began: Instant,
    looked: Option<Instant>,
    waited: Duration,
    answer: Answer,
}

struct Sampler {
    nft: Nftables,
    conntrack: Conntrack,
    followed: HashMap<NotedHandshake, Followed>,
}

/// Runs until the sending end of `tables` is dropped.
pub fn run(tables: &Receiver<Table>, report: impl Fn(Vec<Sample>)) {
    let Ok(mut table) = tables.recv() else {
        return;
    };
    let (mut sampler, mut warned) = (None, false);
    loop {
        let outcome = (sampler.take().map_or_else(Sampler::open, Ok))
            .and_then(|it| sampler.insert(it).look(table));
        let pause = match outcome {
            Ok(samples) if samples.is_empty() => PERIOD,
            Ok(samples) => {
                report(samples);
                PERIOD
            }
            Err(error) => {
                if !std::mem::replace(&mut warned, true) {
                    tracing::warn!(%error, "cannot read handshakes, so no dead backend is noticed for now");
                }
                sampler = None;
                RETRY_PAUSE
            }
        };
        match tables.recv_timeout(pause) {
            Ok(next) => table = next,
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return,
        }
    }
}

impl Sampler {
    fn open() -> io::Result<Self> {
        Ok(Self {
            nft: Nftables::open()?,
            conntrack: Conntrack::open()?,
            followed: HashMap::default(),
        })
    }

    fn look(&mut self, table: Table) -> io::Result<Vec<Sample>> {
        for family in Family::ALL {
            let dump = self
                .nft
                .dump_elements(table, &NotedHandshake::set(family))?;
            let now = Instant::now();
            for (handshake, age) in NotedHandshake::all_in(&dump) {
                self.followed.entry(handshake).or_insert(Followed {
                    began: now.checked_sub(age).unwrap_or(now),
                    looked: None,
                    waited: Duration::ZERO,
                    answer: Answer::Awaited,
                });
            }
        }
        let now = Instant::now();
        // One that is settled stays for as long as the set has it.
        (self.followed).retain(|_, it| {
            now - it.began
                < if it.is_settled() {
                    OLD + PERIOD
                } else {
                    OLDEST
                }
        });
        let mut samples = Vec::new();
        for (handshake, followed) in self.followed.iter_mut().filter(|(_, it)| it.is_due(now)) {
            let flow = self.conntrack.find(handshake.client, handshake.dialled)?;
            samples.extend(followed.update(handshake, flow, now));
        }
        samples.sort_unstable_by_key(|it| it.began + it.waited);
        Ok(samples)
    }
}

impl Followed {
    fn is_settled(&self) -> bool {
        matches!(self.answer, Answer::Refused | Answer::Completed)
    }

    fn is_due(&self, now: Instant) -> bool {
        let age = now - self.began;
        let is_fresh = |looked| age >= OLD && now - looked < LOOK_AT_OLD_EVERY;
        age >= YOUNGEST && !self.is_settled() && !self.looked.is_some_and(is_fresh)
    }

    fn update(
        &mut self,
        handshake: &NotedHandshake,
        flow: Option<Flow>,
        now: Instant,
    ) -> Option<Sample> {
        self.looked = Some(now);
        let earlier = self.answer;
        self.answer = match flow {
            // Conntrack deletes an entry whose first answer is a reset.
            None => Answer::Refused,
            Some(flow) if flow.assured => Answer::Completed,
            Some(flow) if flow.answered => Answer::Accepted,
            Some(_) => Answer::Awaited,
        };
        // A SYN that was sent again may have found another backend, and a port may be used anew.
        if flow.is_some_and(|it| it.server.ip() != handshake.server)
            || (earlier, self.answer) == (Answer::Accepted, Answer::Refused)
        {
            self.answer = Answer::Refused;
            return None;
        }
        if self.answer == Answer::Awaited {
            self.waited = now - self.began;
        }
        ((earlier, self.answer) != (Answer::Accepted, Answer::Accepted)).then_some(Sample {
            client: handshake.client,
            dialled: handshake.dialled,
            server: handshake.server,
            server_port: flow.map(|it| it.server.port()),
            began: self.began,
            waited: self.waited,
            answer: self.answer,
        })
    }
}
