//! Lists and deletes IPVS virtual servers, and reads their affinity. Attribute numbers are those of `linux/ip_vs.h`.

use std::io::BufRead;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;
use std::{fs, io};

use netlink_sys::protocols::NETLINK_GENERIC;

use crate::model::Protocol;
use crate::netlink::{Header, Message, Socket, Writer};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct VirtualServer {
    pub protocol: Protocol,
    pub address: SocketAddr,
    /// Established TCP and SCTP connections. IPVS counts every UDP flow as inactive.
    pub open_connections: u64,
}

/// Reads them from `/proc`, because a netlink request would load IPVS on a node without it.
pub fn virtual_servers() -> io::Result<Vec<VirtualServer>> {
    match fs::read_to_string("/proc/thread-self/net/ip_vs") {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
        listing => listing.map(|listing| parse(&listing)),
    }
}

/// Each virtual server has a line, and then one that begins with `->` for each real server.
fn parse(listing: &str) -> Vec<VirtualServer> {
    let mut servers: Vec<Option<VirtualServer>> = Vec::new();
    for line in listing.lines() {
        match line.split_whitespace().collect::<Vec<_>>()[..] {
            ["->", _address, _method, _weight, active, ..] => {
                if let Some(Some(server)) = servers.last_mut() {
                    server.open_connections += active.parse().unwrap_or(0);
                }
            }
            [protocol, address, ..] => servers.push(parse_server(protocol, address)),
            _ => {}
        }
    }
    servers.into_iter().flatten().collect()
}

/// An IPv4 address and every port are in hexadecimal.
fn parse_server(protocol: &str, address: &str) -> Option<VirtualServer> {
    let (address, port) = address.rsplit_once(':')?;
    Some(VirtualServer {
        protocol: Protocol::ALL.into_iter().find(|it| it.name() == protocol)?,
        address: parse_end(address.trim_matches(['[', ']']), port)?,
        open_connections: 0,
    })
}

fn parse_end(address: &str, port: &str) -> Option<SocketAddr> {
    let address: IpAddr = match address.contains(':') {
        true => address.parse().ok()?,
        false => Ipv4Addr::from_bits(u32::from_str_radix(address, 16).ok()?).into(),
    };
    Some(SocketAddr::new(
        address,
        u16::from_str_radix(port, 16).ok()?,
    ))
}

/// A persistent virtual server's bond of a client to a real server.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Template {
    pub client: IpAddr,
    pub server: VirtualServer,
    pub real_server: SocketAddr,
    pub left: Duration,
}

pub fn templates() -> io::Result<Vec<Template>> {
    let listing = match fs::File::open("/proc/thread-self/net/ip_vs_conn") {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        listing => io::BufReader::new(listing?),
    };
    let lines = listing.lines();
    lines
        .filter_map(|line| line.map(|it| parse_template(&it)).transpose())
        .collect()
}

/// A template is listed among the connections, with the client's port zero.
fn parse_template(line: &str) -> Option<Template> {
    let [
        protocol,
        client,
        "0000",
        to,
        port,
        real,
        real_port,
        _state,
        seconds,
        ..,
    ] = line.split_whitespace().collect::<Vec<_>>()[..]
    else {
        return None;
    };
    Some(Template {
        client: parse_end(client, "0")?.ip(),
        server: parse_server(protocol, &format!("{to}:{port}"))?,
        real_server: parse_end(real, real_port)?,
        left: Duration::from_secs(seconds.parse().ok()?),
    })
}

pub fn delete(servers: &[VirtualServer]) -> io::Result<()> {
    const DELETE_SERVICE: u8 = 3;
    const SERVICE: u16 = 1;
    const FAMILY: u16 = 1;
    const PROTOCOL: u16 = 2;
    const ADDRESS: u16 = 3;
    const PORT: u16 = 4;
    if servers.is_empty() {
        return Ok(());
    }
    let mut socket = Socket::open_on(NETLINK_GENERIC)?;
    let header = generic_header(ipvs_number(&mut socket)?, DELETE_SERVICE);
    for server in servers {
        let (family, mut octets) = match server.address.ip() {
            IpAddr::V4(address) => (libc::AF_INET, address.octets().to_vec()),
            IpAddr::V6(address) => (libc::AF_INET6, address.octets().to_vec()),
        };
        octets.resize(16, 0);
        let identity = |it: &mut Writer| {
            it.bytes(FAMILY, &(family as u16).to_ne_bytes())
                .bytes(PROTOCOL, &u16::from(server.protocol.number()).to_ne_bytes())
                .bytes(ADDRESS, &octets)
                .bytes(PORT, &server.address.port().to_be_bytes());
        };
        socket.request(header, |it| _ = it.nest(SERVICE, identity), |_| {})?;
    }
    Ok(())
}

/// Generic netlink numbers its subsystems as they are loaded.
fn ipvs_number(socket: &mut Socket) -> io::Result<u16> {
    let header = generic_header(libc::GENL_ID_CTRL as u16, libc::CTRL_CMD_GETFAMILY as u8);
    let name = |it: &mut Writer| _ = it.text(libc::CTRL_ATTR_FAMILY_NAME as u16, "IPVS");
    let mut number = None;
    socket.request(header, name, |reply: Message| {
        let bytes = reply.attributes.bytes(libc::CTRL_ATTR_FAMILY_ID as u16);
        number = bytes
            .and_then(|it| it.try_into().ok())
            .map(u16::from_ne_bytes);
    })?;
    number.ok_or_else(|| io::Error::other("the kernel gave IPVS no number"))
}

/// Generic netlink's header is as long as netfilter's, and has the command in place of the family.
fn generic_header(subsystem: u16, command: u8) -> Header {
    Header {
        kind: subsystem,
        flags: libc::NLM_F_ACK as u16,
        family: command,
        resource: 0,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn servers_are_read_with_their_open_connections_and_those_of_a_mark_are_left_out() {
        let listing = "IP Virtual Server version 1.2.1 (size=4096)
Prot LocalAddress:Port Scheduler Flags
  -> RemoteAddress:Port Forward Weight ActiveConn InActConn
TCP  0A600001:01BB rr persistent 2700000 FFFFFFFF
  -> 0AF40101:1F90      Masq    1      2          5
  -> 0AF40201:1F90      Masq    1      1          0
FWM  00000007 rr
  -> 0AF40101:1F90      Masq    1      9          0
UDP  [fd00:0096:0000:0000:0000:0000:0000:000a]:0035 rr
  -> [fd00:0010:0244:0000:0000:0000:0001:0001]:0035      Masq    1      0          4
";
        let server = |protocol, address: &str, open_connections| VirtualServer {
            protocol,
            address: address.parse().unwrap(),
            open_connections,
        };
        let expected = [
            server(Protocol::Tcp, "10.96.0.1:443", 3),
            server(Protocol::Udp, "[fd00:96::a]:53", 0),
        ];
        assert_eq!(parse(listing), expected);
    }
}
