//! The thread that tells the program at once when a route, a neighbour or a link has changed.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use super::program::Epoch;
use crate::netlink::routing_policy::{News, RoutingNews};

/// The kernel tells of some changes, such as an IPv4 route's removal, just before it makes them.
const AFTERMATH: Duration = Duration::from_millis(5);

/// The thread ends with the first news after the epoch has been dropped.
pub struct Lookout {
    wants_survey: Arc<AtomicBool>,
}

impl Lookout {
    pub fn start(epoch: &Arc<Epoch>) -> io::Result<Self> {
        let (mut news, epoch) = (RoutingNews::open()?, Arc::downgrade(epoch));
        let wants_survey = Arc::<AtomicBool>::default();
        let flag = wants_survey.clone();
        let watch = move || {
            while let (heard, Some(epoch)) = (news.wait(), epoch.upgrade()) {
                epoch.raise();
                flag.fetch_or(heard == News::Other, Ordering::Relaxed);
                if !news.comes_within(AFTERMATH) {
                    epoch.raise();
                }
            }
        };
        (std::thread::Builder::new().name("route-news".into())).spawn(watch)?;
        Ok(Self { wants_survey })
    }

    /// Whether an obstacle may have come or gone since the last call.
    pub fn take_wish_for_survey(&self) -> bool {
        self.wants_survey.swap(false, Ordering::Relaxed)
    }
}
