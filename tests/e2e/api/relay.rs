//! Stands between a daemon and the real API server, to record requests and to stage the faults
//! that the server cannot be made to show.

use std::io;
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use futures_util::stream::{self, BoxStream};
use futures_util::{StreamExt, future};
use http::{Request, Response};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::{Frame, Incoming};
use hyper_util::rt::TokioIo;
use kube::config::Kubeconfig;
use tokio::runtime::Runtime;

use crate::rig::daemon::Launch;
use crate::rig::{ApiServer, Node, eventually};

const ADDRESS: &str = "10.0.0.2:8001";

#[derive(Clone, Copy)]
pub enum Trick {
    /// Answers in the server's place.
    Answer(u16, &'static str),
    /// Replaces text in the server's answer.
    Replace(&'static str, &'static str),
    /// Ends the first line of the answer, with no sign of error, just before its last `]`.
    CutShort,
    /// Says nothing more from that same point on, and stays connected.
    Stall,
    /// Sends the head of the answer and nothing else, and stays connected.
    Mute,
}

#[derive(Default)]
struct State {
    /// Each as `METHOD /path?query`.
    requests: Vec<String>,
    tricks: Vec<(&'static [&'static str], Trick)>,
    standing_trick: Option<(&'static [&'static str], Trick)>,
}

pub struct Relay {
    state: Arc<Mutex<State>>,
    _runtime: Runtime,
}

impl Relay {
    /// Its requests to the server are those of the user `proxy`.
    pub fn start(api: &ApiServer) -> Self {
        Self::start_as(api, "proxy")
    }

    pub fn start_as(api: &ApiServer, user: &str) -> Self {
        let runtime = api.netns.runtime();
        // A child that another test has just forked holds the last relay's socket until it execs.
        let mut listener = None;
        eventually("the relay's port to be free", || {
            listener = api.netns.run(|| std::net::TcpListener::bind(ADDRESS)).ok();
            listener.is_some()
        });
        let listener = listener.unwrap();
        listener.set_nonblocking(true).unwrap();
        let file = Kubeconfig::read_from(api.kubeconfig(user)).unwrap();
        let mut config = kube::Config::try_from(file).unwrap();
        (config.proxy_url, config.disable_compression) = (None, true);
        config.default_retry = false;
        let state = Arc::<Mutex<State>>::default();
        let shared = state.clone();
        runtime.spawn(async move {
            let client = kube::Client::try_from(config).unwrap();
            let listener = tokio::net::TcpListener::from_std(listener).unwrap();
            while let Ok((stream, _)) = listener.accept().await {
                let (client, state) = (client.clone(), shared.clone());
                let service = move |request| forward(client.clone(), state.clone(), request);
                let service = hyper::service::service_fn(service);
                let server = hyper::server::conn::http1::Builder::new();
                tokio::spawn(server.serve_connection(TokioIo::new(stream), service));
            }
        });
        Self {
            state,
            _runtime: runtime,
        }
    }

    /// kube-sluice, pointed here.
    pub fn sluice(&self, node: &Node, api: &ApiServer) -> Launch {
        node.sluice(api).arg(format!("--master=http://{ADDRESS}"))
    }

    /// Plays a trick, once, on the next request that has all these `parts`.
    pub fn once(&self, parts: &'static [&'static str], trick: Trick) {
        self.state.lock().unwrap().tricks.push((parts, trick));
    }

    /// Plays a trick on every request that has all these `parts`, until it is called with `None`.
    pub fn always(&self, parts: &'static [&'static str], trick: Option<Trick>) {
        self.state.lock().unwrap().standing_trick = trick.map(|trick| (parts, trick));
    }

    /// The requests so far that have all these `parts`.
    pub fn requests(&self, parts: &[&str]) -> Vec<String> {
        let requests = &self.state.lock().unwrap().requests;
        requests
            .iter()
            .filter(|line| has_all(line, parts))
            .cloned()
            .collect()
    }
}

/// A part that begins with `!` must be absent.
fn has_all(line: &str, parts: &[&str]) -> bool {
    parts.iter().all(|part| match part.strip_prefix('!') {
        Some(absent) => !line.contains(absent),
        None => line.contains(part),
    })
}

type Body = StreamBody<BoxStream<'static, io::Result<Frame<Bytes>>>>;

async fn forward(
    client: kube::Client,
    state: Arc<Mutex<State>>,
    request: Request<Incoming>,
) -> anyhow::Result<Response<Body>> {
    let line = format!("{} {}", request.method(), request.uri());
    let trick = {
        let mut state = state.lock().unwrap();
        let found = state
            .tricks
            .iter()
            .position(|(parts, _)| has_all(&line, parts));
        let standing = state
            .standing_trick
            .filter(|(parts, _)| has_all(&line, parts));
        state.requests.push(line);
        let found = found.map(|index| state.tricks.remove(index));
        found.or(standing).map(|(_, trick)| trick)
    };
    let (status, lines) = if let Some(Trick::Answer(status, text)) = trick {
        (status, stream::iter([text.to_owned()]).boxed())
    } else {
        let (mut head, body) = request.into_parts();
        head.headers.remove("accept-encoding");
        let body = body.collect().await?.to_bytes();
        let response = client.send(Request::from_parts(head, body.into())).await?;
        (response.status().as_u16(), lines_of(response.into_body()))
    };
    let cut = |line: String| line[..line.rfind(']').unwrap()].to_owned();
    let lines = match trick {
        None | Some(Trick::Answer(..)) => lines,
        Some(Trick::Replace(old, new)) => lines.map(move |line| line.replace(old, new)).boxed(),
        Some(Trick::CutShort) => lines.take(1).map(cut).boxed(),
        Some(Trick::Stall) => lines.take(1).map(cut).chain(stream::pending()).boxed(),
        Some(Trick::Mute) => stream::pending().boxed(),
    };
    let frames = lines.map(|line| Ok(Frame::data(line.into())));
    Ok(Response::builder()
        .status(status)
        .body(StreamBody::new(frames.boxed()))?)
}

/// A list is one line, and so is each event of a watch.
fn lines_of(body: kube::client::Body) -> BoxStream<'static, String> {
    let gather = |held: &mut Vec<u8>, chunk: kube::Result<Bytes>| {
        future::ready(chunk.ok().map(|chunk| {
            held.extend_from_slice(&chunk);
            let whole = held
                .iter()
                .rposition(|&byte| byte == b'\n')
                .map_or(0, |end| end + 1);
            String::from_utf8(held.drain(..whole).collect()).unwrap()
        }))
    };
    let lines = body.into_data_stream().scan(Vec::new(), gather);
    lines.filter(|line| future::ready(!line.is_empty())).boxed()
}
