//! Keeps the program on the links that are fit for it, and off all others.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::program::Program;
use super::survey::{Survey, SurveyedLink};
use crate::dataplane::bpf::Attachment;
use crate::observe::SlowLink;

/// A classic filter needs the `clsact` qdisc, and a CNI's bandwidth plugin fails a new pod whose
/// link has that already.
const SETUP_TIME: Duration = Duration::from_secs(10);

pub struct Links {
    is_classic: bool,
    attached: BTreeMap<u32, Attachment>,
    /// When each link's setup is over. `None` until the first survey, whose links are set up.
    set_up_at: Option<BTreeMap<u32, Instant>>,
}

impl Links {
    pub fn new(is_classic: bool) -> Self {
        Self {
            is_classic,
            attached: BTreeMap::new(),
            set_up_at: None,
        }
    }

    pub fn len(&self) -> usize {
        self.attached.len()
    }

    pub fn is_fit(&self, link_index: u32) -> bool {
        self.attached.contains_key(&link_index)
    }

    /// Gives the links that are left to the slow path for a reason of their own.
    pub fn follow(
        &mut self,
        survey: &Survey,
        program: &mut Program,
        now: Instant,
    ) -> Vec<SlowLink> {
        let known = self.set_up_at.take();
        let set_up_at = BTreeMap::from_iter(survey.links.iter().map(|it| {
            let time = match &known {
                Some(known) if self.is_classic => known.get(&it.link.index).copied(),
                _ => Some(now),
            };
            (it.link.index, time.unwrap_or(now + SETUP_TIME))
        }));
        let is_wanted = |it: &&SurveyedLink| {
            survey.obstacle.is_none() && it.obstacle.is_none() && set_up_at[&it.link.index] <= now
        };
        let wanted = survey.links.iter().filter(is_wanted);
        let wanted = BTreeMap::from_iter(wanted.map(|it| (it.link.index, it)));

        self.attached.retain(|index, _| {
            let stays = (wanted.get(index)).is_some_and(|it| !self.is_classic || it.has_our_filter);
            if !stays {
                program.set_fit(*index, false);
            }
            stays
        });
        let mut slow = Vec::from_iter(survey.links.iter().filter_map(|it| {
            Some(SlowLink {
                name: it.link.name.clone(),
                reason: it.obstacle.as_ref()?.to_string(),
            })
        }));
        for (index, SurveyedLink { link, .. }) in wanted {
            if self.is_fit(index) {
                continue;
            }
            match program.code.attach(index, self.is_classic) {
                Ok(attachment) => {
                    self.attached.insert(index, attachment);
                    program.set_fit(index, true);
                }
                Err(error) => slow.push(SlowLink {
                    name: link.name.clone(),
                    reason: format!("the program cannot be attached: {error}"),
                }),
            }
        }
        self.set_up_at = Some(set_up_at);
        slow
    }
}
