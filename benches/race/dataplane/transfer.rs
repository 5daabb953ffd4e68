//! A TCP connection whose two ends are in one thread.
//!
//! The kernel carries a segment all the way inside the call that sends it, so the thread never
//! sleeps, and the time that passes is the CPU time of both ends and of the node between them.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::time::Instant;

use socket2::{SockRef, Socket};

const CHUNK: usize = 32 << 10;
const CHUNKS: usize = 8;
const REQUEST: usize = 100;
const REQUESTS: usize = 32;

pub struct Transfer {
    client: TcpStream,
    server: TcpStream,
}

impl Transfer {
    pub fn open(client: Socket, target: SocketAddr, listener: &TcpListener) -> Self {
        // BBR, which some kernels choose, paces by a timer and not by what the path costs.
        for end in [SockRef::from(&client), SockRef::from(listener)] {
            end.set_tcp_congestion(b"reno").unwrap();
            end.set_tcp_nodelay(true).unwrap();
        }
        client.set_send_buffer_size(4 * CHUNK).unwrap();
        client.connect(&target.into()).unwrap();
        Self {
            client: client.into(),
            server: listener.accept().unwrap().0,
        }
    }

    pub fn seconds_per_gigabyte(&mut self) -> f64 {
        let mut chunk = [0; CHUNK];
        let began = Instant::now();
        for _ in 0..CHUNKS {
            self.client.write_all(&chunk).unwrap();
            self.server.read_exact(&mut chunk).unwrap();
        }
        began.elapsed().as_secs_f64() * 1e9 / (CHUNK * CHUNKS) as f64
    }

    /// That of a request and its response.
    pub fn seconds_per_exchange(&mut self) -> f64 {
        let mut message = [0; REQUEST];
        let began = Instant::now();
        for _ in 0..REQUESTS {
            self.client.write_all(&message).unwrap();
            self.server.read_exact(&mut message).unwrap();
            self.server.write_all(&message).unwrap();
            self.client.read_exact(&mut message).unwrap();
        }
        began.elapsed().as_secs_f64() / REQUESTS as f64
    }
}
