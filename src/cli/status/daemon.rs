//! Asks a running daemon over HTTP.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use anyhow::{Context, bail};
use bytes::Bytes;
use http::StatusCode;
use http_body_util::{BodyExt, Empty, Limited};
use hyper_util::rt::TokioIo;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpSocket, TcpStream};

use crate::config::STATUS_PORT;
use crate::observe::report::{Query, Report};

const DEADLINE: Duration = Duration::from_secs(30);
const LONGEST_ANSWER: usize = 1 << 30;

/// Nothing listens, or what does is not a kube-sluice that has the route.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct NoDaemon(String);

/// The daemon on this host.
pub struct Daemon {
    /// Where it may listen, in the order in which they are tried.
    addresses: Vec<SocketAddr>,
}

impl Daemon {
    /// Without an address, it is looked for at the default status port.
    pub fn new(address: Option<SocketAddr>) -> Self {
        let loopback = |port| {
            [
                IpAddr::from(Ipv4Addr::LOCALHOST),
                Ipv6Addr::LOCALHOST.into(),
            ]
            .map(|ip| SocketAddr::new(ip, port))
        };
        let addresses = match address {
            Some(address) if address.ip().is_unspecified() => loopback(address.port()).into(),
            Some(address) => vec![address],
            None => loopback(STATUS_PORT).into(),
        };
        Self { addresses }
    }

    pub async fn status(&self, query: &Query) -> anyhow::Result<Report> {
        self.ask("/status", query).await
    }

    pub async fn explain<T: DeserializeOwned>(
        &self,
        request: &impl Serialize,
    ) -> anyhow::Result<T> {
        self.ask("/explain", [("q", serde_json::to_string(request)?)])
            .await
    }

    async fn ask<T: DeserializeOwned>(
        &self,
        path: &str,
        query: impl Serialize,
    ) -> anyhow::Result<T> {
        let mut stranger = None;
        for &address in &self.addresses {
            let Ok(Ok(stream)) = tokio::time::timeout(DEADLINE, connect(address)).await else {
                continue;
            };
            let answer = tokio::time::timeout(DEADLINE, get(stream, path, &query)).await;
            let answer = answer.context("the daemon did not answer")?;
            match answer {
                Err(error) if error.is::<NoDaemon>() => {
                    stranger = Some(format!("{address} {error}"))
                }
                answer => return answer,
            }
        }
        let address = self.addresses[0];
        bail!(NoDaemon(stranger.unwrap_or(format!(
            "no daemon listens on {address}; run this on its node, and give --address if its \
             --status-bind-address is another"
        ))))
    }
}

/// The daemon answers loopback peers only, whichever of the node's addresses it listens on.
async fn connect(address: SocketAddr) -> std::io::Result<TcpStream> {
    let (socket, loopback) = match address {
        SocketAddr::V4(_) => (TcpSocket::new_v4()?, IpAddr::from(Ipv4Addr::LOCALHOST)),
        SocketAddr::V6(_) => (TcpSocket::new_v6()?, Ipv6Addr::LOCALHOST.into()),
    };
    socket.bind((loopback, 0).into())?;
    socket.connect(address).await
}

/// One request, on a connection that leads to the daemon by any way.
pub async fn get<T: DeserializeOwned>(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    path: &str,
    query: impl Serialize,
) -> anyhow::Result<T> {
    let (mut sender, connection) =
        hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
    tokio::spawn(connection);
    let request = http::Request::get(format!("{path}?{}", serde_urlencoded::to_string(query)?))
        .header(http::header::HOST, "localhost")
        .body(Empty::<Bytes>::new())?;
    let response = sender
        .send_request(request)
        .await
        .context("cannot ask the daemon")?;
    let status = response.status();
    let body = Limited::new(response.into_body(), LONGEST_ANSWER)
        .collect()
        .await;
    let body = body
        .map_err(anyhow::Error::from_boxed)
        .context("the daemon's answer broke off")?;
    let body = body.to_bytes();
    let text = || String::from_utf8_lossy(&body).trim().to_owned();
    match status {
        StatusCode::OK => serde_json::from_slice(&body).context("the answer is not kube-sluice's"),
        StatusCode::NOT_FOUND => bail!(NoDaemon(format!("has no {path}: is that kube-proxy?"))),
        // The question was understood, and this says why it has no answer.
        StatusCode::UNPROCESSABLE_ENTITY => bail!(text()),
        _ => bail!(
            "the daemon answered {status}: {}",
            crate::model::quote(&text())
        ),
    }
}
