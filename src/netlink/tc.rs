//! A link's qdiscs and classic tc filters. Numbers are those of `linux/rtnetlink.h` and
//! `linux/pkt_cls.h`, and unlike netfilter's they are in the host's byte order.
//!
//! `netlink-packet-route` fails a whole message over an option that it cannot parse, and these
//! are other programs' filters, of any kind.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use libc::{NLM_F_ACK, NLM_F_CREATE, NLM_F_DUMP, NLM_F_EXCL, TCA_KIND, TCA_OPTIONS};
use netlink_sys::protocols::NETLINK_ROUTE;

use super::{Attributes, Header, Message, Socket, Writer};

/// The parent of the `clsact` qdisc, or of the older `ingress` one, and that qdisc's handle.
const QDISC_PARENT: u32 = 0xffff_fff1;
const QDISC_HANDLE: u32 = 0xffff_0000;
/// The parent of the ingress filters, under either qdisc.
const INGRESS: u32 = 0xffff_fff2;
const EGRESS: u32 = 0xffff_fff3;
const ALL_PROTOCOLS: u16 = (libc::ETH_P_ALL as u16).to_be();
const BPF_NAME: u16 = 7;

#[derive(Debug, Clone)]
pub struct Filter {
    pub priority: u16,
    pub handle: u32,
    pub is_bpf_for_all_protocols: bool,
    /// That of a BPF filter.
    pub name: Option<String>,
}

#[derive(Debug, Clone)]
pub struct Qdisc {
    pub link_index: u32,
    pub kind: String,
    /// It is `clsact` or `ingress`, which hold filters and queue nothing.
    pub holds_filters: bool,
}

/// `struct tcmsg`, after the four bytes for which [`Header`] stands.
#[derive(Default)]
struct Subject {
    link_index: u32,
    handle: u32,
    parent: u32,
    /// A filter's priority in the upper half, and its protocol in the lower.
    info: u32,
}

impl Subject {
    fn bpf_filter(link_index: u32, priority: u16, handle: u32) -> Self {
        Self {
            link_index,
            handle,
            parent: INGRESS,
            info: u32::from(priority) << 16 | u32::from(ALL_PROTOCOLS),
        }
    }

    fn parse<'a>(message: &Message<'a>) -> Option<(Self, Attributes<'a>)> {
        let (words, attributes) = message.attributes.0.split_first_chunk::<16>()?;
        let word = |index: usize| u32::from_ne_bytes(words.as_chunks().0[index]);
        let subject = Self {
            link_index: word(0),
            handle: word(1),
            parent: word(2),
            info: word(3),
        };
        Some((subject, Attributes(attributes)))
    }
}

pub struct TrafficControl(Socket);

impl TrafficControl {
    pub fn open() -> io::Result<Self> {
        Socket::open_on(NETLINK_ROUTE).map(Self)
    }

    pub fn qdiscs(&mut self) -> io::Result<Vec<Qdisc>> {
        let qdiscs = self.dump(
            libc::RTM_GETQDISC,
            &Subject::default(),
            |qdisc, attributes| {
                Some(Qdisc {
                    link_index: qdisc.link_index,
                    kind: attributes.text(TCA_KIND)?.into(),
                    holds_filters: qdisc.parent == QDISC_PARENT,
                })
            },
        );
        match qdiscs {
            // The kernel is built without traffic control.
            Err(error) if error.raw_os_error() == Some(libc::EOPNOTSUPP) => Ok(Vec::new()),
            qdiscs => qdiscs,
        }
    }

    /// Those that a packet meets first, in the order that they run.
    pub fn ingress_filters(&mut self, link_index: u32) -> io::Result<Vec<Filter>> {
        self.filters(link_index, INGRESS)
    }

    /// Under the older `ingress` qdisc, the kernel lists the ingress filters again.
    pub fn egress_filters(&mut self, link_index: u32) -> io::Result<Vec<Filter>> {
        self.filters(link_index, EGRESS)
    }

    fn filters(&mut self, link_index: u32, parent: u32) -> io::Result<Vec<Filter>> {
        let subject = Subject {
            link_index,
            parent,
            ..Subject::default()
        };
        self.dump(libc::RTM_GETTFILTER, &subject, |filter, attributes| {
            let is_bpf = attributes.text(TCA_KIND) == Some("bpf");
            let options = attributes.nested(TCA_OPTIONS).unwrap_or_default();
            let is_in_first_chain = attributes.u32(libc::TCA_CHAIN).unwrap_or(0) == 0;
            // Each priority begins with an entry that has no handle, and tells only its kind.
            let is_heading = is_bpf && filter.handle == 0;
            (is_in_first_chain && !is_heading).then(|| Filter {
                priority: (filter.info >> 16) as u16,
                handle: filter.handle,
                is_bpf_for_all_protocols: is_bpf && filter.info as u16 == ALL_PROTOCOLS,
                name: is_bpf.then(|| options.text(BPF_NAME).unwrap_or_default().into()),
            })
        })
    }

    /// A link that has this qdisc or the `ingress` one keeps it.
    pub fn add_clsact(&mut self, link_index: u32) -> io::Result<()> {
        let subject = Subject {
            link_index,
            handle: QDISC_HANDLE,
            parent: QDISC_PARENT,
            info: 0,
        };
        let kind = |it: &mut Writer| _ = it.text(TCA_KIND, "clsact");
        let flags = NLM_F_ACK | NLM_F_CREATE | NLM_F_EXCL;
        match self.request(libc::RTM_NEWQDISC, flags, &subject, kind, |_| {}) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
            outcome => outcome,
        }
    }

    /// What the program returns is the verdict. It is never offloaded.
    pub fn add_bpf_filter(
        &mut self,
        link_index: u32,
        priority: u16,
        handle: u32,
        name: &str,
        program: BorrowedFd,
    ) -> io::Result<()> {
        const DESCRIPTOR: u16 = 6;
        const FLAGS: u16 = 8;
        const GENERAL_FLAGS: u16 = 9;
        const DIRECT_ACTION: u32 = 1;
        const SKIP_HARDWARE: u32 = 1;
        let fill = |filter: &mut Writer| {
            filter.text(TCA_KIND, "bpf").nest(TCA_OPTIONS, |options| {
                options
                    .bytes(DESCRIPTOR, &program.as_raw_fd().to_ne_bytes())
                    .text(BPF_NAME, name)
                    .bytes(FLAGS, &DIRECT_ACTION.to_ne_bytes())
                    .bytes(GENERAL_FLAGS, &SKIP_HARDWARE.to_ne_bytes());
            });
        };
        let subject = Subject::bpf_filter(link_index, priority, handle);
        let flags = NLM_F_ACK | NLM_F_CREATE | NLM_F_EXCL;
        self.request(libc::RTM_NEWTFILTER, flags, &subject, fill, |_| {})
    }

    pub fn delete_bpf_filter(&mut self, link_index: u32, filter: &Filter) -> io::Result<()> {
        let subject = Subject::bpf_filter(link_index, filter.priority, filter.handle);
        let kind = |it: &mut Writer| _ = it.text(TCA_KIND, "bpf");
        self.request(libc::RTM_DELTFILTER, NLM_F_ACK, &subject, kind, |_| {})
    }

    fn dump<T>(
        &mut self,
        kind: u16,
        subject: &Subject,
        read: impl Fn(Subject, Attributes) -> Option<T>,
    ) -> io::Result<Vec<T>> {
        let mut found = Vec::new();
        let each = |message: Message| {
            let parsed = Subject::parse(&message);
            found.extend(parsed.and_then(|(subject, attributes)| read(subject, attributes)));
        };
        self.request(kind, NLM_F_DUMP, subject, |_| {}, each)?;
        Ok(found)
    }

    fn request(
        &mut self,
        kind: u16,
        flags: i32,
        subject: &Subject,
        fill: impl FnOnce(&mut Writer),
        each: impl FnMut(Message),
    ) -> io::Result<()> {
        let header = Header {
            kind,
            flags: flags as u16,
            ..Header::default()
        };
        let words = [
            subject.link_index,
            subject.handle,
            subject.parent,
            subject.info,
        ];
        let words = words.map(u32::to_ne_bytes);
        self.0
            .request(header, |it| fill(it.encoded(words.as_flattened())), each)
    }
}
