//! Backends that die, recover, come and go, with time in steps as the daemon's threads take them.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::packet::Fate;
use super::world::World;
use crate::model::{Change, FrontendKey, Kind, Protocol};
use crate::plan::Load;
use crate::plan::fixtures::{self, NODE, id};
use crate::steering::{Answer, Counted, Order, ProbeResult, ProbeTarget, Reply, Sample};
use crate::table::{LEASE, Options};

const TICK: Duration = Duration::from_millis(50);
const NODE_ITSELF: u8 = 0;
const GATEWAY: u8 = 0;
/// Pods with a higher number are on another node.
const LOCAL_PODS: u8 = 2;

/// What a pod does with a client's SYN, both given by number.
type Network = fn(u8, u8) -> Treatment;

#[derive(Clone, Copy, PartialEq)]
enum Treatment {
    AnswersAfter(u64),
    Drops,
    Refuses,
}
use Treatment::{AnswersAfter, Drops, Refuses};
const WELL: Treatment = AnswersAfter(0);

struct Scene {
    world: World,
    network: Network,
    /// They take turns, one in each tick.
    clients: Vec<u8>,
    /// Clients from this number on are forged.
    first_forged: u8,
    ticks: usize,
    handshakes: Vec<(Sample, Treatment)>,
    replies: Vec<(Instant, ProbeResult)>,
    probes: usize,
    failed: usize,
    open: BTreeMap<IpAddr, u32>,
    ended: Vec<IpAddr>,
}

fn pod(number: u8) -> IpAddr {
    [10, 244, 0, number].into()
}

fn number_of(address: IpAddr) -> u8 {
    address
        .to_string()
        .rsplit('.')
        .next()
        .unwrap()
        .parse()
        .unwrap()
}

fn frontend() -> FrontendKey {
    FrontendKey::new(([198, 18, 0, 1], 80).into(), Protocol::Tcp)
}

fn when(is_so: bool, treatment: Treatment) -> Treatment {
    if is_so { treatment } else { WELL }
}

impl Scene {
    fn new(pods: u8, annotations: &[(&str, &str)]) -> Self {
        Self::with_spec(pods, annotations, &json!({}))
    }

    fn with_spec(pods: u8, annotations: &[(&str, &str)], spec: &Value) -> Self {
        let mut scene = Self {
            world: World::new(1, Options::default(), None),
            network: |_, _| WELL,
            clients: vec![1],
            first_forged: u8::MAX,
            ticks: 0,
            handshakes: Vec::new(),
            replies: Vec::new(),
            probes: 0,
            failed: 0,
            open: BTreeMap::new(),
            ended: Vec::new(),
        };
        let mut service = fixtures::service("s1", 1, &["198.18.0.1"]);
        for (key, value) in annotations {
            service["metadata"]["annotations"][format!("kube-sluice/{key}")] = json!(value);
        }
        for (field, value) in spec.as_object().unwrap() {
            service["spec"][field] = value.clone();
        }
        scene
            .world
            .apply(vec![fixtures::apply(Kind::Service, &service)]);
        scene.set_pods(1..=pods);
        scene
    }

    fn set_pods(&mut self, pods: impl IntoIterator<Item = u8>) {
        let endpoint = |it| json!({"addresses": [pod(it)], "nodeName": if it <= LOCAL_PODS { NODE } else { "far" }});
        let slice = fixtures::slice(
            "s1",
            "s1",
            "TCP",
            &Vec::from_iter(pods.into_iter().map(endpoint)),
        );
        self.world
            .apply(vec![fixtures::apply(Kind::EndpointSlice, &slice)]);
        self.world.come_to_rest().unwrap();
    }

    fn dial(&mut self, client: u8) -> u8 {
        self.world.states.drain(..self.world.states.len() - 1);
        match self
            .world
            .send([203, 0, 113, client].into(), frontend())
            .unwrap()
        {
            Fate::Sent { to, .. } => number_of(to.address),
            other => panic!("{other:?}"),
        }
    }

    /// Where the kernel's rules send many clients.
    fn reached(&mut self) -> BTreeSet<u8> {
        (0..=200).map(|client| self.dial(client)).collect()
    }

    fn percent_to(&mut self, number: u8) -> usize {
        (0..2000).filter(|_| self.dial(1) == number).count() / 20
    }

    fn ejected(&self) -> Vec<u8> {
        let plan = self.world.reconciler.acknowledged(&id("s1")).unwrap();
        let ejected = plan.steering.iter().flat_map(|it| &it.ejected);
        ejected.map(|it| number_of(it.backend.ip())).collect()
    }

    fn tick(&mut self) {
        let now = self.world.now;
        self.ticks += 1;
        if !self.clients.is_empty() {
            let client = self.clients[self.ticks % self.clients.len()];
            let server = self.dial(client);
            let treatment = (self.network)(client, server);
            self.failed += usize::from(matches!(treatment, Drops | Refuses));
            let sample = Sample {
                client: SocketAddr::new([203, 0, 113, client].into(), self.ticks as u16),
                dialled: (frontend().address, 80).into(),
                server: pod(server),
                server_port: (treatment != Refuses).then_some(8080),
                began: now,
                waited: Duration::ZERO,
                answer: Answer::Awaited,
            };
            self.handshakes.push((sample, treatment));
        }
        // `pass_time` would skip a part of each second.
        self.world.now += TICK;
        self.world.objects.time += TICK;
        let expired = self.world.kernel().at(self.world.objects.time);
        self.world.states.extend(expired.map(Into::into));
        let now = self.world.now;
        if self.ticks.is_multiple_of(2) {
            self.report_handshakes(now);
        }
        for (_, result) in Vec::from_iter(self.replies.extract_if(.., |it| it.0 <= now)) {
            self.world.reconciler.handle_probe(result, now);
        }
        while self.world.step().unwrap() || self.world.end_grace_period() {}
        for order in std::mem::take(&mut self.world.followers.orders) {
            self.carry_out(order, now);
        }
    }

    fn report_handshakes(&mut self, now: Instant) {
        for (sample, treatment) in &mut self.handshakes {
            let is_forged = number_of(sample.client.ip()) >= self.first_forged;
            let age = now - sample.began;
            match *treatment {
                Refuses => sample.answer = Answer::Refused,
                AnswersAfter(ms) if age >= Duration::from_millis(ms) => {
                    sample.answer = if is_forged {
                        Answer::Accepted
                    } else {
                        Answer::Completed
                    }
                }
                _ => sample.waited = age,
            }
        }
        let samples = Vec::from_iter(self.handshakes.iter().map(|it| it.0));
        self.world.reconciler.handle_samples(&samples, now);
        (self.handshakes).retain(|(it, _)| it.answer == Answer::Awaited && it.waited.as_secs() < 3);
    }

    fn carry_out(&mut self, order: Order, now: Instant) {
        match order {
            Order::Probe(probe) => {
                self.probes += 1;
                let target = match probe.target {
                    ProbeTarget::Address(address) => number_of(address.ip()),
                    ProbeTarget::Gateway(..) => GATEWAY,
                };
                let (reply, took) = match (self.network)(NODE_ITSELF, target) {
                    AnswersAfter(ms) if Duration::from_millis(ms) < probe.patience => {
                        (Reply::Connected, Duration::from_millis(ms))
                    }
                    Refuses => (Reply::Refused, Duration::ZERO),
                    _ => (Reply::Silence, probe.patience),
                };
                let number = probe.number;
                self.replies.push((
                    now + took,
                    ProbeResult {
                        number,
                        reply,
                        took,
                    },
                ));
            }
            Order::Count(_) => {
                let load = Load {
                    open: self.open.clone(),
                    arrivals: 0,
                };
                let counted = Counted::from_iter([(id("s1").into(), load)]);
                (self.world.reconciler).handle_count(Some(counted), Duration::ZERO, now);
            }
            Order::End(ending) if ending.frontends.contains(&frontend()) => {
                self.ended.extend(ending.endpoints)
            }
            Order::End(_) => {}
        }
    }

    fn run(&mut self, seconds: f64) {
        (0..(seconds / TICK.as_secs_f64()).round() as usize).for_each(|_| self.tick());
    }

    /// The seconds from the first failed connection to the first ejection, if there is one soon.
    fn time_to_eject(&mut self, network: Network) -> Option<f64> {
        (self.network, self.failed) = (network, 0);
        let mut ticks = 0;
        for _ in 0..200 {
            self.tick();
            ticks += u32::from(self.failed > 0);
            if !self.ejected().is_empty() {
                return Some((TICK * ticks).as_secs_f64());
            }
        }
        None
    }
}

#[test]
fn a_dead_backend_is_out_before_a_syn_is_sent_again_and_back_soon_after_it_recovers() {
    let deaths: [(u8, Network); 5] = [
        (1, |_, pod| when(pod == 1, Drops)),
        (3, |_, pod| when(pod == 3, Drops)),
        (4, |_, pod| when(pod == 4, Refuses)),
        // A policy keeps the node's probes from other nodes' pods.
        (3, |client, pod| {
            when(pod == 3 || client == NODE_ITSELF && pod > LOCAL_PODS, Drops)
        }),
        (3, |_, pod| when(pod == 3 || pod == GATEWAY, Drops)),
    ];
    for (case, (dead, network)) in deaths.into_iter().enumerate() {
        let mut scene = Scene::new(4, &[]);
        scene.run(3.0);
        assert_eq!(scene.probes, 0);
        let took = scene.time_to_eject(network).unwrap();
        assert!(took < 0.9, "case {case}: {took} s");
        assert_eq!(scene.ejected(), [dead]);
        assert!(!scene.reached().contains(&dead));

        (scene.failed, scene.probes) = (0, 0);
        scene.run(60.0);
        assert!(
            scene.failed <= 12 && scene.probes <= 12,
            "{} of 1200, {} probes",
            scene.failed,
            scene.probes
        );
        assert_eq!(scene.ejected(), [dead]);

        scene.network = match case {
            3 => |client, pod| when(client == NODE_ITSELF && pod > LOCAL_PODS, Drops),
            _ => |_, _| WELL,
        };
        scene.run(25.0);
        assert_eq!(
            (scene.ejected().len(), scene.reached().len()),
            (0, 4),
            "case {case}"
        );
    }
}

#[test]
fn a_lone_client_that_waits_for_its_one_connection_is_enough() {
    let mut scene = Scene::new(3, &[]);
    scene.run(2.0);
    scene.network = |_, pod| when(pod == 3, Drops);
    for _ in 0..200 {
        if scene.failed == 0 {
            scene.tick();
        }
    }
    scene.clients.clear();
    scene.run(0.8);
    assert_eq!((scene.failed, scene.ejected()), (1, vec![3]));
}

#[test]
fn what_is_not_the_backends_fault_takes_nobody_out() {
    let troubles: [(&str, Network); 8] = [
        ("a policy refuses one client", |client, _| {
            when(client == 1, Drops)
        }),
        ("and the node", |client, _| when(client <= 1, Refuses)),
        ("one pod refuses one client", |client, pod| {
            when((client, pod) == (1, 3), Drops)
        }),
        ("one pod refuses a stranger and the node", |client, pod| {
            when(pod == 3 && [NODE_ITSELF, 9].contains(&client), Drops)
        }),
        ("a backend is slow", |_, pod| {
            when(pod == 3, AnswersAfter(500))
        }),
        ("the uplink is lost", |_, pod| {
            when(pod == GATEWAY || pod > LOCAL_PODS, Drops)
        }),
        ("forged sources are filtered", |client, _| {
            when(client >= 100 || client == NODE_ITSELF, Drops)
        }),
        ("a flood fills every queue", |client, pod| {
            when(client != NODE_ITSELF || pod != 4, Drops)
        }),
    ];
    for (index, (trouble, network)) in troubles.into_iter().enumerate() {
        let mut scene = Scene::new(4, &[]);
        (scene.clients, scene.first_forged) = (vec![1, 2], 100);
        scene.run(3.0);
        match index {
            3 => scene.clients.push(9),
            6.. => scene.clients.extend(100..140),
            _ => {}
        }
        assert_eq!(scene.time_to_eject(network), None, "{trouble}");
        assert!(scene.probes > 0, "{trouble} should have raised a suspicion");
    }
}

#[test]
fn neither_the_last_backend_nor_more_than_half_are_left() {
    for (pods, most) in [(1, 0), (3, 1), (5, 2)] {
        let mut scene = Scene::new(pods, &[]);
        scene.run(2.0);
        scene.network = |_, pod| when(pod > 1, Drops);
        if pods == 1 {
            scene.network = |_, pod| when(pod == 1, Drops);
        }
        scene.run(8.0);
        assert_eq!(scene.ejected().len(), most);
        assert_eq!(scene.reached().len(), usize::from(pods) - most);
        let out = scene.ejected();
        if !out.is_empty() {
            scene.set_pods(out.clone());
            assert_eq!(scene.reached().len(), 1);
        }
    }
}

#[test]
fn a_sticky_service_and_one_that_says_so_do_not_fail_over() {
    let sticky = Scene::with_spec(3, &[], &json!({"sessionAffinity": "ClientIP"}));
    for mut scene in [sticky, Scene::new(3, &[("failover", "off")])] {
        scene.clients = Vec::from_iter(1..40);
        assert_eq!(scene.time_to_eject(|_, pod| when(pod == 1, Drops)), None);
        assert!(scene.failed > 0 && scene.probes == 0);
    }
}

#[test]
fn an_ejection_outlasts_its_lease_only_while_the_daemon_lives() {
    let (plain, sticky) = (json!({}), json!({"sessionAffinity": "ClientIP"}));
    for (balancing, spec) in [("round-robin", &plain), ("random", &sticky)] {
        let mut scene = Scene::with_spec(
            3,
            &[("load-balancing", balancing), ("failover", "on")],
            spec,
        );
        scene.clients = Vec::from_iter(1..40);
        scene.run(2.0);
        scene.time_to_eject(|_, pod| when(pod == 1, Drops)).unwrap();
        assert_eq!(scene.reached(), [2, 3].into());
        scene.run(9.0);
        // A trial takes a client that has no pin.
        scene.world.dynamic.clear();
        scene.run(LEASE.as_secs_f64() - 7.0);
        assert_eq!(scene.reached(), [2, 3].into());

        scene.world.pass_time(LEASE);
        scene.world.dynamic.clear();
        assert_eq!(scene.reached(), [1, 2, 3].into());
        scene.world.restart(&[]);
        scene.world.come_to_rest().unwrap();
        let fresh = scene.world.fresh_twin().unwrap();
        assert_eq!(
            scene.world.kernel().tables[0].describe(),
            fresh.kernel().tables[0].describe()
        );
    }
}

#[test]
fn a_new_endpoints_share_rises_evenly_through_a_restart() {
    let mut scene = Scene::new(1, &[("slow-start", "20s")]);
    scene.clients.clear();
    scene.set_pods(1..=2);
    assert!(scene.percent_to(2) <= 2);
    for expected in [12, 25, 37, 50] {
        scene.run(5.1);
        scene.world.restart(&[]);
        scene.world.come_to_rest().unwrap();
        let percent = scene.percent_to(2);
        assert!(
            percent.abs_diff(expected) <= 6,
            "{percent}% for {expected}%"
        );
    }
    let plan = scene.world.reconciler.acknowledged(&id("s1")).unwrap();
    assert_eq!(plan.steering, None);

    scene.set_pods(5..=6);
    assert!(scene.percent_to(5).abs_diff(50) <= 6);
}

#[test]
fn the_least_loaded_backend_gets_the_new_connections_until_it_has_caught_up() {
    let mut scene = Scene::new(1, &[("load-balancing", "least-connections")]);
    scene.clients.clear();
    scene.open.insert(pod(1), 100);
    scene.run(1.0);
    scene.set_pods(1..=2);
    assert!(scene.percent_to(2) >= 98);
    scene.open.insert(pod(2), 100);
    scene.run(1.0);
    assert!(scene.percent_to(2).abs_diff(50) <= 6);
}

#[test]
fn connections_end_a_timeout_after_their_endpoint_left_even_if_no_daemon_saw_it_go() {
    let mut scene = Scene::new(3, &[("drain-timeout", "10s")]);
    scene.clients.clear();
    scene.set_pods([1]);
    scene.run(5.0);
    scene.set_pods([1, 3]);
    scene.run(4.9);
    assert_eq!(scene.ended, [] as [IpAddr; 0]);
    scene.run(0.2);
    assert_eq!(scene.ended, [pod(2)]);

    scene.open = [(pod(1), 1), (pod(7), 1)].into();
    scene.world.restart(&[]);
    scene.run(10.5);
    assert_eq!(scene.ended, [pod(2), pod(7)]);

    // Its address passes to another Service, whose connections are not its to end.
    let heir = fixtures::service("s2", 2, &["198.18.0.1"]);
    scene.world.apply(vec![
        Change::Delete(Kind::Service, id("s1")),
        fixtures::apply(Kind::Service, &heir),
    ]);
    scene.run(10.5);
    assert_eq!(scene.ended, [pod(2), pod(7)]);
}
