//! Making a connection, and telling what became of it.

use std::collections::BTreeSet;
use std::io::{self, ErrorKind, Read};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsFd;
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use socket2::{Domain, Socket, Type};

use super::wait::{deadline, retry, stretched};
use super::{Family, Netns};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Protocol {
    Tcp,
    Udp,
    Sctp,
}

impl Protocol {
    /// As Kubernetes spells it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Tcp => "TCP",
            Self::Udp => "UDP",
            Self::Sctp => "SCTP",
        }
    }

    pub(super) fn socket(self, address: SocketAddr) -> io::Result<Socket> {
        let (kind, protocol) = match self {
            Self::Tcp => (Type::STREAM, socket2::Protocol::TCP),
            Self::Udp => (Type::DGRAM, socket2::Protocol::UDP),
            Self::Sctp => (Type::STREAM, socket2::Protocol::SCTP),
        };
        Socket::new(Domain::for_address(address), kind, Some(protocol))
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Outcome {
    Answered(Answer),
    /// A reset, or an ICMP error.
    Refused,
    /// Silence.
    Dropped,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Answer {
    pub pod: String,
    /// Where the pod was reached, after DNAT. A UDP socket may name only its wildcard.
    pub at: SocketAddr,
    /// The source that the pod saw.
    pub source: IpAddr,
}

impl Outcome {
    /// The name of the pod that answered, if one did.
    pub fn pod(&self) -> Option<&str> {
        match self {
            Self::Answered(answer) => Some(&answer.pod),
            _ => None,
        }
    }
}

/// Where connections come from.
#[derive(Clone)]
pub struct Client {
    netns: Netns,
    source: Option<IpAddr>,
}

impl Client {
    /// With no `source`, the kernel picks one.
    pub fn new(netns: &Netns, source: Option<IpAddr>) -> Self {
        let netns = netns.clone();
        Self { netns, source }
    }

    pub fn tcp(&self, target: SocketAddr) -> Probe {
        self.probe(Protocol::Tcp, target)
    }

    pub fn udp(&self, target: SocketAddr) -> Probe {
        self.probe(Protocol::Udp, target)
    }

    pub fn probe(&self, protocol: Protocol, target: SocketAddr) -> Probe {
        Probe {
            client: self.clone(),
            protocol,
            target,
            source_port: None,
            // Under TCP's first retransmission, so that one lost SYN shows.
            patience: stretched(Duration::from_millis(700)),
        }
    }
}

/// A connection that can be tried any number of times, each from a fresh source port.
#[derive(Clone)]
pub struct Probe {
    client: Client,
    protocol: Protocol,
    target: SocketAddr,
    source_port: Option<u16>,
    patience: Duration,
}

impl std::fmt::Display for Probe {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} to {}", self.protocol.name(), self.target)?;
        self.client
            .source
            .map_or(Ok(()), |ip| write!(f, " from {ip}"))
    }
}

impl Probe {
    pub fn source_port(mut self, port: u16) -> Self {
        self.source_port = Some(port);
        self
    }

    /// How long a silence means [`Outcome::Dropped`]. A few milliseconds suit a TCP probe that
    /// should be dropped, since the kernel makes the whole handshake inside `connect`.
    pub fn patience(mut self, patience: Duration) -> Self {
        self.patience = stretched(patience);
        self
    }

    /// One attempt.
    pub fn once(&self) -> Outcome {
        self.attempt(match self.protocol {
            Protocol::Udp => self.patience,
            _ => scheduling_delay(),
        })
    }

    fn attempt(&self, time_to_answer: Duration) -> Outcome {
        match self.open() {
            Ok(connection) => connection.ask_within(time_to_answer),
            Err(outcome) => outcome,
        }
    }

    /// One attempt, which must be answered.
    #[track_caller]
    pub fn answer(&self) -> Answer {
        match self.attempt(scheduling_delay()) {
            Outcome::Answered(answer) => answer,
            other => panic!("{self}: {other:?}"),
        }
    }

    /// Who answers `count` attempts, all of which must be answered.
    #[track_caller]
    pub fn pods(&self, count: usize) -> Vec<String> {
        let mut pods = BTreeSet::new();
        for _ in 0..count {
            pods.insert(self.answer().pod);
        }
        pods.into_iter().collect()
    }

    /// Tries until any pod answers.
    #[track_caller]
    pub fn wait_for_answer(&self) -> Answer {
        self.wait_for_answer_if("an answer", |_| true)
    }

    /// Tries until this pod answers.
    #[track_caller]
    pub fn wait_for_pod(&self, pod: &str) -> Answer {
        self.wait_for_answer_if(&format!("pod {pod}"), |answer| answer.pod == pod)
    }

    /// Tries until it is refused, or dropped.
    #[track_caller]
    pub fn wait_for(&self, expected: Outcome) {
        super::eventually_eq(&format!("{self}: {expected:?}"), expected, || self.once());
    }

    #[track_caller]
    fn wait_for_answer_if(&self, what: &str, wanted: impl Fn(&Answer) -> bool) -> Answer {
        let mut hasty = self.clone().patience(Duration::from_millis(20));
        retry(deadline(), &format!("{self}: {what}"), || {
            hasty.patience = self.patience.min(hasty.patience.mul_f32(1.5));
            match hasty.once() {
                Outcome::Answered(answer) if wanted(&answer) => Ok(answer),
                other => Err(other),
            }
        })
    }

    /// Opens a connection that lasts; for UDP, a flow with one source port.
    #[track_caller]
    pub fn connect(&self) -> Connection {
        match self.open() {
            Ok(connection) => connection,
            Err(outcome) => panic!("{self}: {outcome:?}"),
        }
    }

    /// The same, or what became of the attempt.
    pub fn open(&self) -> Result<Connection, Outcome> {
        let socket = self.bound_socket();
        socket.set_nonblocking(true).unwrap();
        match socket.connect(&self.target.into()) {
            Ok(()) => {}
            Err(error) if error.raw_os_error() == Some(libc::EINPROGRESS) => {
                self.finish_handshake(&socket)?;
            }
            Err(error) => return Err(outcome_of(&error)),
        }
        socket.set_nonblocking(false).unwrap();
        let patience = self.patience;
        Ok(Connection { socket, patience })
    }

    fn finish_handshake(&self, socket: &Socket) -> Result<(), Outcome> {
        // An ICMP error that arrives while `connect` holds the socket is only a soft error,
        // which wakes no poll but shows in SO_ERROR.
        let check = || match socket.take_error().unwrap() {
            Some(error) => Err(outcome_of(&error)),
            None => Ok(()),
        };
        check()?;
        let writable = PollFd::new(socket.as_fd(), PollFlags::POLLOUT);
        let timeout = PollTimeout::try_from(self.patience).unwrap();
        let ready = poll(&mut [writable], timeout).unwrap();
        check()?;
        if ready == 0 {
            Err(Outcome::Dropped)
        } else {
            Ok(())
        }
    }

    fn bound_socket(&self) -> Socket {
        let Client { netns, source } = &self.client;
        let socket = netns
            .run(|| self.protocol.socket(self.target))
            .unwrap_or_else(|error| panic!("{self}: cannot open a socket: {error}"));
        let family = Family::of(self.target.ip());
        // A transparent socket may use an address that its host does not have.
        match family {
            Family::V4 => socket.set_ip_transparent_v4(source.is_some()),
            Family::V6 => socket.set_ip_transparent_v6(source.is_some()),
        }
        .unwrap();
        if self.protocol == Protocol::Tcp {
            // Closing with a reset leaves nothing in TIME_WAIT.
            socket.set_linger(Some(Duration::ZERO)).unwrap();
        }
        let ip = source.unwrap_or(family.pick("0.0.0.0", "::").parse().unwrap());
        retry(deadline(), "a free source port", || {
            let port = self.source_port.unwrap_or_else(|| netns.next_port());
            socket.bind(&SocketAddr::new(ip, port).into())
        });
        socket
    }
}

/// An open connection to a [`Responder`](super::responder::Responder).
pub struct Connection {
    socket: Socket,
    patience: Duration,
}

impl Connection {
    /// How long [`Connection::ask`] waits.
    pub fn with_patience(mut self, patience: Duration) -> Self {
        self.patience = stretched(patience);
        self
    }

    pub fn socket(&self) -> &Socket {
        &self.socket
    }

    /// One more round trip.
    pub fn ask(&self) -> Outcome {
        self.ask_within(self.patience)
    }

    fn ask_within(&self, patience: Duration) -> Outcome {
        self.socket.set_read_timeout(Some(patience)).unwrap();
        match self.socket.send(b"?") {
            // The sender's own firewall stopped it; only the read tells a reject from a drop.
            Err(error) if error.kind() == ErrorKind::PermissionDenied => {}
            Err(error) => return outcome_of(&error),
            Ok(_) => {}
        }
        let mut buffer = [0; 512];
        loop {
            return match (&self.socket).read(&mut buffer) {
                Ok(0) => Outcome::Refused,
                Ok(length) => Outcome::Answered(parse_answer(&buffer[..length])),
                Err(error) if error.kind() == ErrorKind::Interrupted => continue,
                Err(error) => outcome_of(&error),
            };
        }
    }
}

/// How long a responder may take over a question that has reached it.
fn scheduling_delay() -> Duration {
    stretched(Duration::from_secs(5))
}

fn parse_answer(bytes: &[u8]) -> Answer {
    let text = String::from_utf8_lossy(bytes);
    let [pod, at, peer, ..] = text.split_whitespace().collect::<Vec<_>>()[..] else {
        panic!("{text:?} is not a responder's answer");
    };
    Answer {
        pod: pod.to_owned(),
        at: at.parse().unwrap(),
        source: peer.parse::<SocketAddr>().unwrap().ip(),
    }
}

fn outcome_of(error: &io::Error) -> Outcome {
    use ErrorKind::*;
    match error.kind() {
        ConnectionRefused | ConnectionReset | BrokenPipe => Outcome::Refused,
        WouldBlock | TimedOut | PermissionDenied | HostUnreachable => Outcome::Dropped,
        _ => panic!("a probe failed in a way that no proxy causes: {error}"),
    }
}
