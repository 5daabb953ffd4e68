//! Which conntrack entries the fast path may stand in for, and what they need then. It does no I/O.

use super::layout::{LAPSE, SLOW_PERIOD};
use crate::model::Protocol;
use crate::netlink::conntrack::{Entry, Flow, Window};

/// An entry that has this long to live outlasts any packet that the program forwards for it.
const SHORTEST_LIFE: u64 = 2 * SLOW_PERIOD.as_secs() + LAPSE.as_secs();

/// Whether all that conntrack does to the entry's packets is to translate them.
fn is_plain_translation(entry: &Entry) -> bool {
    let flow = &entry.flow;
    let is_open = match flow.protocol {
        Protocol::Tcp => entry.window.is_some(),
        Protocol::Udp => true,
        Protocol::Sctp => false,
    };
    is_open
        && flow.assured
        && flow.is_translated()
        && flow.zone.is_none()
        && !flow.has_reply_zone
        && !flow.began_with_cookie
        && !entry.needs_every_packet
}

pub fn may_enter(entry: &Entry) -> bool {
    is_plain_translation(entry) && u64::from(entry.seconds_left) >= SHORTEST_LIFE
}

/// A tuple can be used again, and an id is only a hash.
pub fn is_entry_of(flow: &Flow, entry: &Entry) -> bool {
    let identity = |it: &Flow| (it.id, it.client, it.dialled, it.server, it.seen_as);
    identity(flow) == identity(&entry.flow)
}

pub fn may_stay(flow: &Flow, entry: &Entry) -> bool {
    is_entry_of(flow, entry) && is_plain_translation(entry)
}

/// Conntrack sees a segment now and then, but not the ACKs that follow it. What it concludes from
/// that would end an idle connection early, or refuse its reset.
pub fn needs_relaxing(window: Window) -> bool {
    !window.is_liberal || window.awaits_ack || window.judges_resets
}

/// The timeout of an entry whose flow leaves. Its last packet may have come a whole period after
/// the last that conntrack saw, which matters little to a TCP connection's days.
pub fn parting_timeout(entry: &Entry) -> Option<u32> {
    let timeout = entry
        .seconds_left
        .saturating_add(SLOW_PERIOD.as_secs() as u32);
    (entry.flow.protocol == Protocol::Udp).then_some(timeout)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::dataplane::fast_path::program::tests::random_flow;

    fn open_connection() -> Entry {
        let mut flow = random_flow(&mut fastrand::Rng::with_seed(1));
        flow.protocol = Protocol::Tcp;
        Entry {
            flow,
            seconds_left: 16,
            window: Some(Window::default()),
            needs_every_packet: false,
        }
    }

    fn edited(edit: fn(&mut Entry)) -> Entry {
        let mut entry = open_connection();
        edit(&mut entry);
        entry
    }

    #[test]
    fn only_an_open_flow_that_conntrack_merely_translates_enters_and_stays() {
        let open = open_connection();
        assert!(may_enter(&open) && may_stay(&open.flow, &open));
        let unfit: [fn(&mut Entry); 8] = [
            |it| it.window = None,
            |it| it.needs_every_packet = true,
            |it| it.flow.protocol = Protocol::Sctp,
            |it| it.flow.assured = false,
            |it| it.flow.server = it.flow.dialled,
            |it| it.flow.zone = Some([0, 1]),
            |it| it.flow.has_reply_zone = true,
            |it| it.flow.began_with_cookie = true,
        ];
        for entry in unfit.map(edited) {
            assert!(!may_enter(&entry), "{entry:?}");
            assert!(!may_stay(&entry.flow, &entry), "{entry:?}");
        }
        assert!(!may_enter(&edited(|it| it.seconds_left = 15)));
    }

    #[test]
    fn a_flow_does_not_stay_for_a_later_entry_with_its_tuple() {
        let later: [fn(&mut Entry); 3] = [
            |it| it.flow.id += 1,
            |it| it.flow.server.set_port(1),
            |it| it.flow.seen_as.set_port(1),
        ];
        for entry in later.map(edited) {
            assert!(may_enter(&entry) && !may_stay(&open_connection().flow, &entry));
        }
    }
}
