//! What goes into the reconciler and what comes out, apart from changes to objects.

use std::sync::Arc;
use std::time::Duration;

use crate::firewall::ListState;
use crate::flood::Vigilance;
use crate::model::{FrontendKey, Kind, ListName, ObjectId};
use crate::plan::{Frontend, NodeView, Plan};
use crate::steering::Order;
use crate::table::Retiming;
use crate::wire::nft::{Batch, Table};

/// To be carried out in order. Each names the `Reconciler` method that takes its outcome.
#[derive(Debug)]
pub enum Command {
    /// Read back what the kernel holds, for `handle_found`.
    Read {
        /// The addresses in named lists too, which takes long.
        with_lists: bool,
    },
    /// For `handle_committed`.
    Commit(Batch),
    /// Have the kernel validate a transaction and discard it, for `handle_checked`.
    Check(Batch),
    /// Commit pins. A refusal costs only stickiness, so there is no outcome.
    WritePins(Batch),
    /// For `handle_pins`.
    ReadPins(Table, PinPurpose),
    /// Take the tables apart in bounded transactions, for `handle_removed`.
    Remove(Vec<Table>),
    /// Call `handle_grace_period_over` once every packet that is in a hook now has left it.
    StartGracePeriod,
    /// The early drop and the conntrack cleaner hear of a change before nftables does, so they never
    /// drop or cut what that admits.
    SetPlan(Arc<ObjectId>, Arc<Plan>),
    SetList(ListName, ListState),
    SetNode(Arc<NodeView>),
    /// What the surveys for `handle_survey` must do from now on.
    SetVigilance(Vigilance),
    /// For `handle_probe` and `handle_count`.
    Steer(Order),
}

#[derive(Debug, Clone)]
pub enum PinPurpose {
    /// They are a predecessor's, and must be handled before the next round.
    Inherit,
    /// These may be read in the background. No other such reading is asked for meanwhile.
    Retime {
        retimings: Vec<Retiming>,
        /// How long before the command the first of them took effect.
        waited: Duration,
    },
}

/// What has happened, for those who report it or act on it afterwards.
#[derive(Debug)]
pub enum Fact {
    ObjectChanged(Kind, Arc<ObjectId>),
    /// The kernel holds the Service's new plan.
    Acknowledged(Transition),
    /// A grace period later, no packet is still being handled by the old one.
    Settled(Transition),
    /// No packet is still being judged by the list as it was before some edit. It comes with the
    /// version in force, unless a newer one was being written.
    ListSettled(ListName, Option<ListState>),
    NodeAcknowledged(Arc<NodeView>),
    /// Frontends that were found in the kernel, and that no Service has.
    LeftoversRemoved(Vec<FrontendKey>),
    /// Every Service has been written since the table was last read.
    Loaded {
        table: Table,
        repaired: Option<RepairCause>,
    },
    /// A grace period after that.
    LoadSettled,
    RoundEnded {
        full: bool,
        caught_up: bool,
    },
    Failed(Refusal),
    /// The table has refused too much, so the other is filled in its place.
    Shunned(Table),
}

#[derive(Debug, Clone)]
pub struct Transition {
    pub service: Arc<ObjectId>,
    /// Without the frontends that have passed to another Service.
    pub old: Arc<Plan>,
    pub new: Arc<Plan>,
}

impl Transition {
    pub fn frontends(&self) -> (&[Frontend], &[Frontend]) {
        (&self.old.frontends, &self.new.frontends)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RepairCause {
    /// Another program changed our table.
    Drift,
    /// Events were lost, so it may have.
    Doubt,
    /// The kernel refused a commit.
    Refusal,
}

/// The kernel said no, or did not answer.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Refusal {
    pub errno: i32,
    pub message: String,
}

impl Refusal {
    /// The same transaction may well succeed later.
    pub(super) fn is_transient(&self) -> bool {
        matches!(
            self.errno,
            libc::ENOMEM | libc::ENOBUFS | libc::EAGAIN | libc::EINTR
        )
    }

    /// It says that the table is not as we thought, or that the reply was lost. No Service is to
    /// blame for either.
    pub(super) fn is_about_the_table(&self) -> bool {
        matches!(
            self.errno,
            libc::ENOENT | libc::EEXIST | libc::EBUSY | libc::EPERM | libc::EIO | libc::ENOBUFS
        )
    }
}
