//! A policy whose deny list and allow list get new names, round after round.

use std::net::IpAddr;

use serde_json::{Value, json};

use super::firewall::{padded_list, policy};
use super::{ApiServer, Cluster, Lab, eventually};

pub struct Renaming {
    pub denied: Vec<IpAddr>,
    pub allowed: Vec<IpAddr>,
    /// How many other entries each list has.
    pub others: u32,
}

impl Renaming {
    /// Applies round 0.
    pub fn begin(&self, api: &ApiServer) {
        api.apply_all(self.lists(0));
        api.apply(edge(0));
    }

    /// Applies a round's steps in `order`: 0 is the new lists, 1 the policy's edit, and 2 the old
    /// lists' deletion.
    pub fn apply(&self, api: &ApiServer, round: usize, order: [usize; 3]) {
        for step in order {
            match step {
                0 => api.apply_all(self.lists(round)),
                1 => api.apply(edge(round)),
                _ => self.lists(round - 1).iter().for_each(|it| api.delete(it)),
            }
        }
    }

    #[track_caller]
    pub fn wait_for(lab: &Lab, round: usize) {
        eventually("the old lists to go", || {
            let sets = lab.node().netns.nft_names("sets");
            sets.contains(&format!("/deny-{round}/")) && !sets.contains(&format!("-{}/", round - 1))
        });
    }

    fn lists(&self, round: usize) -> [Value; 2] {
        [("deny", &self.denied), ("allow", &self.allowed)]
            .map(|(role, hosts)| padded_list(&format!("{role}-{round}"), hosts, self.others))
    }
}

fn edge(round: usize) -> Value {
    let spec = json!({"deny": [format!("deny-{round}")], "allow": [format!("allow-{round}")]});
    policy("edge", spec)
}
