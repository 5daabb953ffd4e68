//! Clients that come at a steady rate, whatever becomes of the others.

use std::net::{Ipv4Addr, SocketAddr};
use std::time::{Duration, Instant};

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpSocket;
use tokio::task::JoinSet;

use crate::packets::tcp_socket;

/// Each is a connection of its own, from an address of its own.
const REQUESTS_PER_SECOND: u32 = 200;
/// Enough for one lost SYN.
pub const PATIENCE: Duration = Duration::from_secs(2);
const FIRST_CLIENT: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 0);

/// How long each request took, if it was answered. None waits for another.
pub async fn honest_clients(
    target: SocketAddr,
    round: u32,
    duration: Duration,
) -> Vec<Option<Duration>> {
    let count = REQUESTS_PER_SECOND * duration.as_secs() as u32;
    let mut ticks = tokio::time::interval(Duration::from_secs(1) / REQUESTS_PER_SECOND);
    let mut requests = JoinSet::new();
    for number in 0..count {
        ticks.tick().await;
        let source = Ipv4Addr::from_bits(FIRST_CLIENT.to_bits() + round * count + number);
        requests.spawn(async move {
            let began = Instant::now();
            let answer = tokio::time::timeout(PATIENCE, request(source, target)).await;
            matches!(answer, Ok(Ok(1..))).then(|| began.elapsed())
        });
    }
    requests.join_all().await
}

async fn request(source: Ipv4Addr, target: SocketAddr) -> std::io::Result<usize> {
    let socket = tcp_socket(Some(source));
    socket.set_nonblocking(true)?;
    let mut stream = TcpSocket::from_std_stream(socket.into())
        .connect(target)
        .await?;
    stream.write_all(b"?").await?;
    stream.read(&mut [0; 128]).await
}
