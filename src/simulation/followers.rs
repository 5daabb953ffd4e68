//! The parts of the daemon that follow the reconciler: the early drop and the conntrack cleaner.

use std::sync::Arc;

use super::oracle::Oracle;
use super::packet::Packet;
use super::world::Outcome;
use crate::dataplane::conntrack::{Disposal, Ledger};
use crate::dataplane::early::model::ModelProgram;
use crate::model::{Backend, Family, FrontendKey};
use crate::netlink::conntrack::Flow;
use crate::plan::NodeView;
use crate::reconcile::{Command, Fact};
use crate::steering::Order;

const MOST_CONNECTIONS: usize = 64;

/// They start afresh with each process.
pub struct Followers {
    pub program: ModelProgram,
    pub node: Arc<NodeView>,
    /// Those that no test has taken yet.
    pub orders: Vec<Order>,
    ledger: Ledger,
}

/// The open connections, which outlive a process.
#[derive(Default)]
pub struct Connections {
    open: Vec<(FrontendKey, Packet, Backend)>,
    pub cut: usize,
}

impl Followers {
    pub fn new() -> Self {
        Self {
            program: ModelProgram::new(),
            node: Arc::default(),
            orders: Vec::new(),
            ledger: Ledger::default(),
        }
    }

    pub fn handle_command(&mut self, command: Command) {
        match command {
            Command::SetPlan(service, plan) => {
                self.program.set_plan(&service, &plan);
                self.ledger.expect_guards(&plan.frontends);
            }
            Command::SetList(name, state) => {
                self.program
                    .set_list(name.clone(), state.addresses().cloned());
                self.ledger.expect_list(name, state);
            }
            Command::Steer(order) => self.orders.push(order),
            Command::SetNode(node) => {
                self.program.set_node(&node);
                self.ledger.expect_node(node.clone());
                self.node = node;
            }
            _ => {}
        }
    }

    pub fn handle_fact(&mut self, fact: Fact) {
        match fact {
            Fact::Settled(transition) => {
                let (old, new) = transition.frontends();
                self.ledger.service_changed(old, new);
            }
            Fact::ListSettled(name, in_force) => self.ledger.list_changed(&name, in_force.as_ref()),
            Fact::NodeAcknowledged(node) => self.ledger.node_changed(node),
            Fact::LeftoversRemoved(keys) => keys
                .into_iter()
                .for_each(|key| self.ledger.remove_frontend(key)),
            Fact::LoadSettled => self.ledger.resume(),
            _ => {}
        }
    }

    pub fn sweep(&mut self, connections: &mut Connections, oracle: &Oracle) -> Outcome {
        self.ledger.sift_lists();
        if self.ledger.urgency().is_none() {
            return Ok(());
        }
        for family in Family::ALL {
            let suspects = self.ledger.take_suspects(family);
            let is_cut = |(key, packet, backend): &mut (FrontendKey, Packet, Backend)| {
                let flow = Flow {
                    protocol: packet.protocol,
                    client: packet.source,
                    dialled: packet.target,
                    server: (backend.address, backend.port).into(),
                    seen_as: packet.source,
                    answered: true,
                    assured: true,
                    closed: false,
                    handshake: crate::flood::Handshake::Done,
                    window_scale: None,
                    began_with_cookie: false,
                    zone: None,
                    has_reply_zone: false,
                    id: 0,
                };
                key.family() == family
                    && suspects.all_concerns.sources
                    && self
                        .ledger
                        .judge(&flow, &suspects, |_| Some(packet.link.into()))
                        == Disposal::Excluded
            };
            for (key, packet, _) in connections.open.extract_if(.., is_cut) {
                connections.cut += 1;
                if oracle.never_refuses(key, &packet) && !oracle.excuses_losses {
                    return Err(format!("{packet:?} was cut, but every state admits it"));
                }
            }
        }
        Ok(())
    }
}

impl Connections {
    pub fn open(&mut self, key: FrontendKey, packet: Packet, backend: Backend) {
        if self.open.len() == MOST_CONNECTIONS {
            self.open.remove(0);
        }
        self.open.push((key, packet, backend));
    }

    /// For a node that is at rest.
    pub fn check_that_none_is_refused(&self, oracle: &Oracle) -> Outcome {
        match self
            .open
            .iter()
            .find(|(key, packet, _)| oracle.always_refuses(*key, packet))
        {
            Some((_, packet, _)) => Err(format!("{packet:?} is still connected, but is refused")),
            None => Ok(()),
        }
    }
}
