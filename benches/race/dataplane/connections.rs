//! The time of a TCP handshake.

use std::net::{Ipv4Addr, SocketAddr};
use std::time::{Duration, Instant};

use super::{over_first, take_turns};
use crate::figures::median;
use crate::packets::tcp_socket;
use crate::rig::Netns;

const ROUNDS: usize = 2001;
const HANDSHAKES_PER_TURN: usize = 9;

#[derive(Clone, Copy)]
pub struct Route<'a> {
    pub client: &'a Netns,
    pub source: Option<Ipv4Addr>,
    pub target: SocketAddr,
}

impl Route<'_> {
    fn handshake(&self) -> f64 {
        let (socket, began) = (tcp_socket(self.source), Instant::now());
        let outcome = socket.connect_timeout(&self.target.into(), Duration::from_secs(5));
        let took = began.elapsed();
        outcome.unwrap_or_else(|error| panic!("cannot connect to {}: {error}", self.target));
        took.as_secs_f64()
    }
}

/// The seconds that a handshake takes on the first route, and how many times as long it takes on
/// each of the others.
pub fn compare(routes: &[Route]) -> (f64, Vec<f64>) {
    let samples = take_turns(routes.len(), ROUNDS, |index| {
        let route = routes[index];
        let turn = || (0..HANDSHAKES_PER_TURN).map(|_| route.handshake());
        median(route.client.run(|| turn().collect()))
    });
    (median(samples[0].clone()), over_first(&samples))
}
