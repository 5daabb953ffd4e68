//! The demo's hosts: a node, and peers that each hang off it by a veth.
//!
//! Every namespace is anonymous, so the kernel removes it when the process ends, however it ends.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::os::fd::AsRawFd;
use std::thread;
use std::time::Duration;

use anyhow::Context;
use netlink_packet_route::link::{InfoData, InfoVeth};
use nix::errno::Errno;
use nix::mount::{MsFlags, mount};
use nix::net::if_::if_nametoindex;
use nix::sched::{CloneFlags, setns, unshare};
use nix::unistd::{getegid, geteuid};
use rtnetlink::{Handle, LinkUnspec, LinkVeth, RouteMessageBuilder};
use socket2::{Domain, Socket, Type};

/// A private tmpfs, once [`become_node`] has returned.
pub const SCRATCH: &str = "/dev/shm";
const PEER_LINK: &str = "eth0";
const ANSWER_TIMEOUT: Duration = Duration::from_secs(10);

/// Moves the process into the node's namespaces. It must have one thread so far.
pub fn become_node() -> anyhow::Result<()> {
    let private = || unshare(CloneFlags::CLONE_NEWNET | CloneFlags::CLONE_NEWNS);
    let isolated = match private() {
        Err(Errno::EPERM) => enter_user_namespace().and_then(|()| Ok(private()?)),
        outcome => outcome.map_err(io::Error::from),
    };
    isolated.and_then(|()| Ok(mount_scratch()?)).context(
        "cannot make the demo's namespaces; run it as root, or where unprivileged user \
         namespaces are allowed",
    )?;
    fs::write("/proc/sys/net/ipv4/ip_forward", "1").context("cannot turn forwarding on")?;
    configure(async |node| bring_up(node, "lo").await.map(drop))
}

fn enter_user_namespace() -> io::Result<()> {
    let user = geteuid();
    let group = getegid();
    unshare(CloneFlags::CLONE_NEWUSER)?;
    fs::write("/proc/self/setgroups", "deny")?;
    fs::write("/proc/self/uid_map", format!("0 {user} 1"))?;
    fs::write("/proc/self/gid_map", format!("0 {group} 1"))
}

fn mount_scratch() -> nix::Result<()> {
    let none = None::<&str>;
    let tmpfs = Some("tmpfs");
    mount(none, "/", none, MsFlags::MS_REC | MsFlags::MS_PRIVATE, none)?;
    mount(tmpfs, SCRATCH, tmpfs, MsFlags::empty(), none)
}

/// A client or a pod. The node is host 1 of its /24.
pub struct Peer {
    namespace: File,
}

impl Peer {
    /// `link` names the node's end of the veth. The node's default route may lead to it, as to
    /// the world outside.
    pub fn plug_in(link: &str, address: Ipv4Addr, outside: bool) -> anyhow::Result<Self> {
        let [a, b, c, _] = address.octets();
        let gateway = Ipv4Addr::new(a, b, c, 1);
        let namespace = on_own_thread(|| {
            unshare(CloneFlags::CLONE_NEWNET)?;
            File::open("/proc/thread-self/ns/net")
        })?;
        let peer = Self { namespace };
        let far_end = LinkUnspec::new_with_name(PEER_LINK).setns_by_fd(peer.namespace.as_raw_fd());
        let veth = LinkVeth::new(link, PEER_LINK)
            .set_info_data(InfoData::Veth(InfoVeth::Peer(far_end.build())));
        configure(async |node| {
            let added = node.link().add(veth.build()).execute().await;
            added.context("cannot add a veth pair; the kernel needs CONFIG_VETH")?;
            connect_link(node, link, gateway, outside.then_some(address)).await
        })?;
        peer.run(|| {
            configure(async |it| connect_link(it, PEER_LINK, address, Some(gateway)).await)
        })?;
        Ok(peer)
    }

    /// Answers every connection with `name`, until the process ends.
    pub fn serve(&self, port: u16, name: &'static str) -> anyhow::Result<()> {
        let listener = self.run(|| {
            // Or the flood would be noted in the machine's log. A kernel may lack the setting.
            _ = fs::write("/proc/sys/net/ipv4/tcp_syncookies", "2");
            Ok(TcpListener::bind((Ipv4Addr::UNSPECIFIED, port))?)
        })?;
        thread::spawn(move || {
            for mut connection in listener.incoming().flatten() {
                // The client reports an answer that does not come.
                _ = connection.write_all(name.as_bytes());
            }
        });
        Ok(())
    }

    /// The name of the pod that answers, or `None` if the SYN meets silence.
    pub fn dial(&self, target: SocketAddr, timeout: Duration) -> anyhow::Result<Option<String>> {
        self.run(|| {
            let mut connection = match TcpStream::connect_timeout(&target, timeout) {
                Err(error) if error.kind() == io::ErrorKind::TimedOut => return Ok(None),
                connection => connection?,
            };
            connection.set_read_timeout(Some(ANSWER_TIMEOUT))?;
            let mut name = String::new();
            connection.read_to_string(&mut name)?;
            Ok(Some(name))
        })
        .with_context(|| format!("a connection to {target} failed"))
    }

    /// It sends whole IP packets, with any source.
    pub fn raw_socket(&self) -> anyhow::Result<Socket> {
        let protocol = Some(libc::IPPROTO_RAW.into());
        self.run(|| Ok(Socket::new(Domain::IPV4, Type::RAW, protocol)?))
    }

    fn run<T: Send>(&self, work: impl FnOnce() -> anyhow::Result<T> + Send) -> anyhow::Result<T> {
        on_own_thread(|| {
            setns(&self.namespace, CloneFlags::CLONE_NEWNET)?;
            work()
        })
    }
}

/// A network namespace belongs to a thread, so the caller stays where it is.
fn on_own_thread<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    thread::scope(|scope| scope.spawn(work).join())
        .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

/// Gives `work` an rtnetlink connection to the calling thread's namespace.
fn configure(work: impl AsyncFnOnce(&Handle) -> anyhow::Result<()>) -> anyhow::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_io()
        .build()?;
    runtime.block_on(async {
        let (connection, handle, _) = rtnetlink::new_connection()?;
        tokio::spawn(connection);
        work(&handle).await
    })
}

async fn bring_up(host: &Handle, link: &str) -> anyhow::Result<u32> {
    let index = if_nametoindex(link)?;
    let up = LinkUnspec::new_with_index(index).up().build();
    host.link().set(up).execute().await?;
    Ok(index)
}

async fn connect_link(
    host: &Handle,
    link: &str,
    address: Ipv4Addr,
    gateway: Option<Ipv4Addr>,
) -> anyhow::Result<()> {
    let index = bring_up(host, link).await?;
    let assignment = host.address().add(index, address.into(), 24);
    assignment.execute().await?;
    if let Some(gateway) = gateway {
        let route = RouteMessageBuilder::<Ipv4Addr>::new()
            .gateway(gateway)
            .priority(index);
        host.route().add(route.build()).execute().await?;
    }
    Ok(())
}
