//! Other programs' rules and sets in nf_tables, which is also where iptables-nft keeps its own.
//! Attribute numbers are those of `linux/netfilter/nf_tables.h` and `nf_tables_compat.h`.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use super::extension::{TCP_SYN, address_length};
use super::{Action, Chain, Edit, Extension, Extent, ForeignRule, Listing, NewRule};
use crate::model::Family;
use crate::netlink::nft::numbers::*;
use crate::netlink::nft::{BaseChain, Batch, Element, Hook, Operation, Rule, Table, commit};
use crate::netlink::{Attributes, Socket, Writer, address};

/// Asks about one table. What does not exist gives no replies.
struct Reader<'a> {
    socket: &'a mut Socket,
    family: Family,
    table: &'a str,
}

impl Reader<'_> {
    fn get(
        &mut self,
        operation: Operation,
        narrow: impl FnOnce(&mut Writer),
        mut each: impl FnMut(Attributes),
    ) -> io::Result<()> {
        // Tables, chains and sets are asked for one at a time, by name.
        let flags = match operation {
            Operation::GetRules | Operation::GetElements => libc::NLM_F_DUMP,
            _ => libc::NLM_F_ACK,
        };
        let outcome = self.socket.request(
            operation.header(self.family.into(), flags),
            |request| narrow(request.text(TABLE, self.table)),
            |reply| each(reply.attributes),
        );
        match outcome {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            outcome => outcome,
        }
    }

    fn rules(&mut self, chain: Option<&str>) -> io::Result<Vec<ForeignRule>> {
        let family = self.family;
        let mut rules = Vec::new();
        let narrow = |request: &mut Writer| {
            if let Some(chain) = chain {
                request.text(NAME, chain);
            }
        };
        let each = |rule: Attributes| rules.extend(parse_rule(family, rule));
        self.get(Operation::GetRules, narrow, each)?;
        Ok(rules)
    }
}

/// The rules of one chain, or of all, in the order that they run.
pub fn rules(
    socket: &mut Socket,
    family: Family,
    table: &str,
    chain: Option<&str>,
) -> io::Result<Vec<ForeignRule>> {
    let mut reader = Reader {
        socket,
        family,
        table,
    };
    reader.rules(chain)
}

pub fn list(socket: &mut Socket, family: Family, extent: Extent) -> io::Result<Listing> {
    let mut reader = Reader {
        socket,
        family,
        table: extent.table,
    };
    let mut listing = Listing::default();
    reader.get(Operation::GetTables, |_| {}, |_| listing.is_in_use = true)?;
    if !listing.is_in_use {
        return Ok(listing);
    }
    for &name in extent.chains {
        let narrow = |request: &mut Writer| _ = request.text(CHAIN_NAME, name);
        let found = |chain: Attributes| {
            let policy_drops = chain.u32(CHAIN_POLICY) == Some(libc::NF_DROP as u32);
            listing.chains.push(Chain { name, policy_drops });
        };
        reader.get(Operation::GetChains, narrow, found)?;
        if !extent.is_whole {
            listing.rules.extend(reader.rules(Some(name))?);
        }
    }
    if extent.is_whole {
        listing.rules = reader.rules(None)?;
    }
    Ok(listing)
}

/// The addresses in a set whose elements time out, each with the time since it was refreshed.
pub fn recent_addresses(
    socket: &mut Socket,
    family: Family,
    table: &str,
    set: &str,
) -> io::Result<Vec<(IpAddr, Duration)>> {
    const SET_TIMEOUT: u16 = 11;
    let mut reader = Reader {
        socket,
        family,
        table,
    };
    let narrow = |request: &mut Writer| _ = request.text(NAME, set);
    let mut set_timeout = None;
    let found = |set: Attributes| set_timeout = set.u64(SET_TIMEOUT);
    reader.get(Operation::GetSets, narrow, found)?;

    let parse = |element: Attributes| {
        let address = address(Element(element).key())?;
        let timeout = element.u64(ELEMENT_TIMEOUT).or(set_timeout)?;
        let idle = timeout.saturating_sub(element.u64(ELEMENT_EXPIRY)?);
        Some((address, Duration::from_millis(idle)))
    };
    let mut addresses = Vec::new();
    let each = |reply: Attributes| addresses.extend(reply.list(ELEMENT_LIST).filter_map(parse));
    reader.get(Operation::GetElements, narrow, each)?;
    Ok(addresses)
}

/// If another program has deleted a rule that the edit names, the kernel refuses all of it.
pub fn edit(
    socket: &mut Socket,
    family: Family,
    name: &'static str,
    edit: &Edit,
) -> io::Result<()> {
    let table = Table {
        family: family.into(),
        name,
    };
    let mut batch = Batch::default();
    for &chain in &edit.new_chains {
        batch.add_table_if_missing(table);
        if chain == "POSTROUTING" {
            let base = BaseChain::nat(Hook::Postrouting, libc::NF_IP_PRI_NAT_SRC);
            batch.add_base_chain(table, chain, base);
        } else {
            batch.add_chain(table, chain);
        }
    }
    for rule in &edit.deletions {
        batch.delete_rule(table, &rule.chain, rule.id);
    }
    for new in &edit.additions {
        let rule = encode(new);
        match new.place.before {
            Some(handle) => batch.insert_rule(table, &new.place.chain, handle, &rule),
            None => batch.add_rule(table, &new.place.chain, &rule),
        }
    }
    commit(socket, batch).map_err(|refusal| refusal.cause)?;

    // The kernel refuses to delete what is in use, so each deletion is a transaction of its own.
    for chain in &edit.unwanted_chains {
        let mut batch = Batch::default();
        batch.delete_unused_chain(table, chain);
        _ = commit(socket, batch);

        let mut batch = Batch::default();
        batch.delete_empty_table(table);
        _ = commit(socket, batch);
    }
    Ok(())
}

/// Writes the rule as iptables-nft itself would, so that it can still read the table.
fn encode(new: &NewRule) -> Rule {
    let mut rule = Rule::new();
    for test in &new.matches {
        rule = rule.iptables_match(&test.name, test.revision, &test.data);
    }
    rule = rule.counter();
    match &new.target {
        Some(target) => rule.iptables_target(&target.name, target.revision, &target.data),
        None => rule.accept(),
    }
}

/// What a rule's register holds, for the comparison that follows.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Loaded {
    Destination,
    Protocol,
    DestinationPort,
    TcpFlags,
    Other,
}

fn parse_rule(family: Family, attributes: Attributes) -> Option<ForeignRule> {
    const COMPARISON_OPERATOR: u16 = 2;
    const COMPARISON_DATA: u16 = 3;
    const LOOKUP_SET: u16 = 1;
    let mut rule = ForeignRule {
        chain: attributes.text(NAME)?.into(),
        id: attributes.u64(RULE_HANDLE)?,
        comment: attributes.bytes(RULE_USERDATA).and_then(comment),
        ..ForeignRule::default()
    };
    let mut loaded = Loaded::Other;
    // A `dnat to` loads its address and its port before it.
    let mut nat_address = None;
    let mut nat_port = None;
    for expression in attributes.list(RULE_EXPRESSIONS) {
        let data = expression.nested(EXPRESSION_DATA).unwrap_or_default();
        match expression.text(EXPRESSION_NAME)? {
            "match" => extension(data)?.describe_match(&mut rule),
            "target" => rule.action = extension(data)?.action(address_length(family)),
            "reject" => rule.action = Action::Refuse,
            "immediate" => {
                let constant = data.nested(IMMEDIATE_DATA)?;
                if let Some(verdict) = constant.nested(DATA_VERDICT) {
                    rule.action = action(verdict);
                }
                let value = constant.bytes(DATA_VALUE).unwrap_or_default();
                nat_address = address(value).or(nat_address);
                nat_port = port(value).or(nat_port);
            }
            "nat" => {
                let target = nat_address.zip(nat_port).map(SocketAddr::from);
                rule.action = target.map_or(Action::Other, Action::Dnat);
            }
            "cmp" => {
                let value = data.nested(COMPARISON_DATA)?.bytes(DATA_VALUE)?;
                match (loaded, value) {
                    _ if data.u32(COMPARISON_OPERATOR) != Some(libc::NFT_CMP_EQ as u32) => {}
                    (Loaded::Protocol, &[number]) => {
                        rule.match_protocol(number);
                        continue;
                    }
                    (Loaded::TcpFlags, [TCP_SYN]) => continue,
                    (Loaded::Destination, _) => rule.destination = address(value),
                    (Loaded::DestinationPort, _) => rule.destination_port = port(value),
                    _ => {}
                }
                rule.is_selective = true;
            }
            "bitwise" if loaded == Loaded::TcpFlags => {}
            "lookup" => {
                rule.is_selective = true;
                rule.list = data.text(LOOKUP_SET).map(String::from);
            }
            "counter" | "log" => {}
            name => {
                loaded = what_loads(family, name, data);
                rule.is_selective |= loaded == Loaded::Other;
            }
        }
    }
    Some(rule)
}

fn what_loads(family: Family, expression: &str, data: Attributes) -> Loaded {
    const META_KEY: u16 = 2;
    const PAYLOAD_BASE: u16 = 2;
    const PAYLOAD_OFFSET: u16 = 3;
    const PAYLOAD_LENGTH: u16 = 4;
    const NETWORK: u32 = libc::NFT_PAYLOAD_NETWORK_HEADER as u32;
    const TRANSPORT: u32 = libc::NFT_PAYLOAD_TRANSPORT_HEADER as u32;
    let payload = [PAYLOAD_BASE, PAYLOAD_OFFSET, PAYLOAD_LENGTH].map(|it| data.u32(it));
    match (expression, family, payload.map(Option::unwrap_or_default)) {
        ("meta", ..) if data.u32(META_KEY) == Some(libc::NFT_META_L4PROTO as u32) => {
            Loaded::Protocol
        }
        ("payload", Family::V4, [NETWORK, 9, 1]) => Loaded::Protocol,
        ("payload", Family::V4, [NETWORK, 16, 4]) => Loaded::Destination,
        ("payload", Family::V6, [NETWORK, 24, 16]) => Loaded::Destination,
        ("payload", _, [TRANSPORT, 2, 2]) => Loaded::DestinationPort,
        ("payload", _, [TRANSPORT, 13, 1]) => Loaded::TcpFlags,
        _ => Loaded::Other,
    }
}

fn action(verdict: Attributes) -> Action {
    match verdict.text(VERDICT_CHAIN) {
        Some(chain) => Action::Jump(chain.into()),
        None if verdict.u32(VERDICT_CODE) == Some(libc::NF_DROP as u32) => Action::Refuse,
        None if verdict.u32(VERDICT_CODE) == Some(libc::NFT_RETURN as u32) => Action::Return,
        None => Action::Other,
    }
}

fn extension(data: Attributes) -> Option<Extension> {
    Some(Extension {
        name: data.text(EXTENSION_NAME)?.into(),
        revision: data.u32(EXTENSION_REVISION)?.try_into().ok()?,
        data: data.bytes(EXTENSION_DATA)?.into(),
    })
}

/// Some releases of iptables-nft store a comment as `nft` does: a type of zero, a length, a text.
fn comment(userdata: &[u8]) -> Option<String> {
    let text = std::ffi::CStr::from_bytes_until_nul(userdata.strip_prefix(&[0])?.get(1..)?);
    Some(text.ok()?.to_string_lossy().into_owned())
}

fn port(bytes: &[u8]) -> Option<u16> {
    bytes.try_into().ok().map(u16::from_be_bytes)
}
