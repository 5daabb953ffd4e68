//! From an object's JSON to the model, in one pass and without a tree of values.

mod balancing;
mod endpoints;
mod entries;
mod field;
mod firewall;
mod flood;
mod list;
mod list_names;
mod metadata;
mod network;
mod port_ranges;
mod port_sets;
mod ranges;
mod reader;
mod service;
#[cfg(test)]
mod tests;

use serde::Deserialize;
use serde::de::{DeserializeOwned, Error as _};

use self::field::Text;
pub use self::list::{LONGEST_COMMENT, parse_end};
use self::metadata::Metadata;
use self::reader::Reader;
use super::{Kind, Object, ObjectId, Parsed, Problem, Reason};

/// Problems stay in memory, and become log lines and Events.
pub const PROBLEMS_PER_REASON: usize = 20;

/// Reads one object as the node named `node_name` sees it. Fails only when the JSON does not
/// even say which object it is.
pub fn decode(kind: Kind, json: &[u8], node_name: &str) -> Result<Parsed, serde_json::Error> {
    read_kind(kind, json, node_name, Reader::keeping(PROBLEMS_PER_REASON))
}

/// As [`decode`], for an object that may not have been applied yet. It keeps every problem, finds
/// them in objects that are not ours as well, and yields a Service that has no cluster IP.
pub fn inspect(kind: Kind, json: &[u8]) -> Result<Parsed, serde_json::Error> {
    read_kind(kind, json, "", Reader::thorough())
}

fn read_kind(
    kind: Kind,
    json: &[u8],
    node_name: &str,
    reader: Reader,
) -> Result<Parsed, serde_json::Error> {
    match kind {
        Kind::Service => read::<service::Document>(kind, json, node_name, reader),
        Kind::EndpointSlice => read::<endpoints::Slice>(kind, json, node_name, reader),
        Kind::Endpoints => read::<endpoints::Legacy>(kind, json, node_name, reader),
        Kind::Node => read::<network::NodeDocument>(kind, json, node_name, reader),
        Kind::ServiceCidr => read::<network::ServiceCidr>(kind, json, node_name, reader),
        Kind::SourceRangeList => read::<list::Document>(kind, json, node_name, reader),
        Kind::SourceRangePolicy => read::<firewall::PolicyDocument>(kind, json, node_name, reader),
        Kind::Namespace => read::<firewall::NamespaceDocument>(kind, json, node_name, reader),
        Kind::PeerNode => read::<network::Peer>(kind, json, node_name, reader),
    }
}

/// The fields that we read of one kind.
trait Wire: DeserializeOwned {
    fn metadata(&self) -> &Metadata;

    fn object(&self, id: &ObjectId, node_name: &str, reader: &mut Reader) -> Option<Object>;
}

fn read<W: Wire>(
    kind: Kind,
    json: &[u8],
    node_name: &str,
    mut reader: Reader,
) -> Result<Parsed, serde_json::Error> {
    let wire = match serde_json::from_slice::<W>(json) {
        Ok(wire) => wire,
        Err(error) => return undecodable(kind, json, &error),
    };
    let metadata = wire.metadata();
    let mut parsed = identify(kind, &metadata.namespace, &metadata.name, &metadata.uid)?;
    let named = [
        reader.optional(&metadata.name, "metadata.name"),
        reader.optional(&metadata.namespace, "metadata.namespace"),
    ];
    parsed.object = wire
        .object(&parsed.id, node_name, &mut reader)
        .filter(|_| named.iter().all(Result::is_ok));
    parsed.problems = reader.finish();
    Ok(parsed)
}

/// Wrong types never lead here. A repeated key, broken text or an enormous number does.
fn undecodable(
    kind: Kind,
    json: &[u8],
    error: &serde_json::Error,
) -> Result<Parsed, serde_json::Error> {
    #[derive(Deserialize)]
    struct Named {
        metadata: Names,
    }
    #[derive(Default, Deserialize)]
    #[serde(default)]
    struct Names {
        name: Text,
        namespace: Text,
        uid: Text,
    }

    let names = serde_json::from_slice::<Named>(json)?.metadata;
    let mut parsed = identify(kind, &names.namespace, &names.name, &names.uid)?;
    let message = format!(
        "cannot be read, so it is left out: {}",
        error.to_string().escape_debug()
    );
    parsed
        .problems
        .push(Problem::new(Reason::Undecodable, "", message));
    Ok(parsed)
}

fn identify(
    kind: Kind,
    namespace: &Text,
    name: &Text,
    uid: &Text,
) -> Result<Parsed, serde_json::Error> {
    // `name: 8080` is a fault, but it still says which object has it.
    fn written(field: &Text) -> Option<&str> {
        match field {
            Text::Wrong(text) => Some(text),
            _ => field.filled(),
        }
    }

    let name = written(name).ok_or_else(|| serde_json::Error::missing_field("metadata.name"))?;
    let namespace = if kind.is_namespaced() {
        written(namespace).unwrap_or("default")
    } else {
        ""
    };
    Ok(Parsed {
        kind,
        id: ObjectId::new(namespace, name),
        uid: uid
            .get()
            .filter(|_| {
                matches!(
                    kind,
                    Kind::Service | Kind::SourceRangeList | Kind::SourceRangePolicy
                )
            })
            .cloned(),
        object: None,
        problems: Vec::new(),
    })
}
