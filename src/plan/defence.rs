//! What this node does about a flood against one Service. [`crate::flood`] decides it.
//!
//! All but [`Relays`] is for the packets that come by a link that faces outside.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::{Cookies, Frontend, Settings};
use crate::model::{FrontendKey, Problem, Protocol, Reason, Service, SynCookies, annotation};

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Defence {
    pub cookies: CookieStage,
    /// By the port that is dialled, the window scale that its backends were seen to use.
    pub window_scales: BTreeMap<u16, u8>,
    /// `None` unless the Service has lately crowded conntrack.
    pub shedding: Option<Shedding>,
    /// Those that [`Shedding::HeavySources`] turns away. Sorted.
    pub heavy_sources: Vec<IpNet>,
    /// Those whose clients [`Shedding::NewClients`] leaves alone, since the flood is of another.
    pub spared_protocols: BTreeSet<Protocol>,
    pub relays: Relays,
}

/// The nodes that send a flood on to this node's backends. Their new connections to those are
/// turned away while anybody's are.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Relays {
    pub sources: BTreeSet<IpAddr>,
    #[serde(skip)]
    pub backends: BTreeSet<FrontendKey>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum CookieStage {
    #[default]
    Off,
    /// SYNs go to the backends again, and the cookies that were given out are still taken.
    Ending,
    Answering,
}

/// Whose new connections are turned away.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Shedding {
    #[default]
    Nobody,
    HeavySources,
    NewClients,
}

impl Defence {
    /// Gives cookies to frontends that have their backends, and tells what a flood has set off.
    pub(super) fn apply(
        self,
        (service, settings): (&Service, &Settings),
        frontends: &mut [Frontend],
        problems: &mut Vec<Problem>,
    ) -> Option<Box<Flood>> {
        let stage = match (service.syn_cookies, settings.why_no_cookies) {
            (SynCookies::On, Some(why)) => {
                let path = annotation::path(annotation::SYN_COOKIES);
                let message = format!("this node cannot answer with SYN cookies, because {why}");
                problems.push(Problem::new(Reason::FloodDefenceMissing, path, message));
                CookieStage::Off
            }
            (_, Some(_)) => CookieStage::Off,
            (SynCookies::On, None) => CookieStage::Answering,
            (SynCookies::Off, None) => self.cookies.min(CookieStage::Ending),
            (SynCookies::Auto, None) => self.cookies,
        };
        for frontend in &mut *frontends {
            if stage != CookieStage::Off && takes_cookies(frontend) {
                let scale = self.window_scales.get(&frontend.key.port);
                frontend.cookies = Some(Cookies {
                    answers: stage == CookieStage::Answering,
                    window_scale: scale.copied().unwrap_or(settings.window_scale),
                });
            }
        }
        let is_served = |protocol: &_| frontends.iter().any(|it| it.key.protocol == *protocol);
        let flood = Flood {
            syn_cookies: stage == CookieStage::Answering && service.syn_cookies != SynCookies::On,
            shedding: self.shedding,
            heavy_sources: self.heavy_sources,
            spared_protocols: self
                .spared_protocols
                .into_iter()
                .filter(is_served)
                .collect(),
            relays: self.relays,
        };
        problems.extend(flood.problems());
        (flood != Flood::default()).then(|| flood.into())
    }
}

/// Where outsiders get no backend, a cookie would tell them that they had connected.
fn takes_cookies(frontend: &Frontend) -> bool {
    let backends = (frontend.local_backends.as_ref()).unwrap_or(&frontend.backends);
    frontend.key.protocol == Protocol::Tcp && !frontend.key.span.is_block() && !backends.is_empty()
}

/// The defences that a flood has set off.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Flood {
    pub syn_cookies: bool,
    /// As in [`Defence`], like the rest.
    pub shedding: Option<Shedding>,
    pub heavy_sources: Vec<IpNet>,
    pub spared_protocols: Vec<Protocol>,
    pub relays: Relays,
}

impl Flood {
    /// Their words never change, since each change would be another Event.
    fn problems(&self) -> Vec<Problem> {
        let mut problems = Vec::new();
        if self.syn_cookies {
            let message = "many of its handshakes go unanswered, so SYNs from outside are \
                           answered with cookies";
            problems.push(Problem::new(Reason::SynFlood, "", message));
        }
        if self.shedding.is_some() {
            let message = "its connections crowd the node's conntrack table, so new ones from \
                           outside are turned away while there is no room";
            let fix = "ban the top clients that `kube-sluice status` shows, limit each source, \
                       or raise nf_conntrack_max";
            problems.push(Problem::new(Reason::ConntrackCrowded, "", message).with_fix(fix));
        }
        problems
    }
}
