//! The Service that some values ask for, as far as they tell without their chart.

use std::collections::BTreeMap;

use compact_str::CompactString;
use foldhash::HashMap;

use super::blocks::{self, Block};
use super::merged::{Merged, Spot};
use super::ports::Port;
use super::release::{PLAIN_VALUES, Release};
use crate::cli::repository::balancer_address;
use crate::cli::repository::placeholder::is_placeholder;
use crate::model::{Kind, ObjectId, Service, annotation};
use crate::source::files::{Document, Located, Scalar, Tree, Value};

/// A Service must have a port, though only its chart may know the number.
const STAND_IN_PORT: i64 = 1;

/// How much a sketch says about what will be in a cluster.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Certainty {
    /// One layer alone, which others may override or complete.
    Fragment,
    /// A whole Service, which may be installed in place of another, or not at all.
    Alternative,
    Released,
}

pub struct Sketch {
    /// It has a stand-in name, so that it can be decoded.
    pub document: Document,
    pub certainty: Certainty,
    /// The kind and name of the object that holds the values.
    pub release: (&'static str, ObjectId),
    /// The map that describes the Service.
    pub spot: Spot,
    /// False if its port numbers are stand-ins.
    pub has_ports: bool,
    /// Its restriction is limited to ports that only its chart knows, so any port may be open.
    pub restricts_unknown_ports: bool,
    /// The values name no type, so they are only a part of what the chart uses.
    pub is_type_assumed: bool,
    /// Phrases about what the values leave open.
    pub assumptions: Vec<String>,
    /// The values that another program has yet to fill in. Only a fragment holds them.
    pub unresolved: Vec<Spot>,
    namespace: Option<String>,
    /// By the path of a field in the document.
    spots: HashMap<String, Spot>,
}

type Entries = BTreeMap<CompactString, Tree>;

impl Sketch {
    /// `None` if the block says nothing about who reaches a Service.
    pub(super) fn new(block: &Block, release: &Release, certainty: Certainty) -> Option<Self> {
        let is_fragment = certainty == Certainty::Fragment;
        let says_nothing = block.kind.is_none()
            && block.spec.is_empty()
            && block.annotations.is_empty()
            && block.other_annotations.is_empty();
        if says_nothing || !(block.is_enabled || is_fragment) {
            return None;
        }
        let mut spot = block.place.spot();
        // A chart's built-in values have no line.
        if spot.line == 0 {
            spot.line = release.line;
        }
        let line = spot.line;
        let mut sketch = Self {
            document: Document {
                kind: Kind::Service,
                tree: Tree::of_text(line, ""),
            },
            certainty,
            release: (release.kind, release.id.clone()),
            spot,
            has_ports: block.ports.iter().any(|port| port.number.is_some()),
            restricts_unknown_ports: false,
            is_type_assumed: false,
            assumptions: Vec::new(),
            unresolved: Vec::new(),
            namespace: release.namespace.clone().filter(|it| !is_placeholder(it)),
            spots: HashMap::default(),
        };
        let mut spec = sketch.spec(block);
        let mut annotations = sketch.annotations(block);
        sketch.leave_out_unknown_ports(block, &mut annotations);
        let kind = sketch.service_type(block, &spec, &annotations)?;
        // Another layer may change the type, and with it what the fragment's ranges guard.
        if is_fragment {
            sketch.spots.remove("spec.type");
        } else {
            spec.insert("type".into(), kind);
            spec.insert("ports".into(), sketch.ports(block));
        }
        let metadata = [
            ("name", Tree::of_text(line, "values")),
            ("annotations", Tree::of_entries(line, annotations)),
            ("labels", labels(block)),
        ];
        let root = [
            ("metadata", Tree::of_entries(line, metadata)),
            ("spec", Tree::of_entries(line, spec)),
        ];
        sketch.document.tree = Tree::of_entries(line, root);
        Some(sketch)
    }

    /// The chart decides the Service's name, so this one tells where its values are. No real
    /// Service can have it.
    pub fn id(&self, default_namespace: &str) -> ObjectId {
        let holder = match &self.release {
            (PLAIN_VALUES, _) => self.spot.origin.file.trim_start_matches("./"),
            (_, id) => &id.name,
        };
        let namespace = self.namespace.as_deref().unwrap_or(default_namespace);
        ObjectId::new(namespace, &format!("{holder}:{}", self.spot.path))
    }

    /// Where the field that a problem names is written, if it is.
    pub fn spot_of(&self, found: &Located) -> Option<Spot> {
        let field = found.problem.field.as_str();
        let ends = field.rmatch_indices(['.', '[']).map(|(index, _)| index);
        let mut splits = [field.len()]
            .into_iter()
            .chain(ends)
            .map(|it| field.split_at(it));
        splits.find_map(|(head, rest)| {
            let spot = self.spots.get(head).filter(|spot| spot.line > 0)?;
            Some(Spot {
                origin: spot.origin.clone(),
                line: found.line,
                path: [&spot.path, rest].concat(),
            })
        })
    }

    /// Takes away the addresses and NodePorts by which the Service could clash with another.
    pub fn drop_claims(service: &mut Service) {
        service.external_ips = Box::default();
        service.load_balancer_ips = Box::default();
        (service.ports.iter_mut()).for_each(|port| port.node_port = None);
    }

    /// `None` if the value is unresolved, and so left out.
    fn take(&mut self, field: String, value: &Merged) -> Option<Tree> {
        let tree = value.tree();
        let mut texts = tree.items().iter().chain([tree]).filter_map(Tree::text);
        if self.certainty != Certainty::Fragment && texts.any(is_placeholder) {
            let path = &value.path;
            (self.assumptions).push(format!("{path} is not resolved, and is taken to be unset"));
            self.unresolved.push(value.spot());
            return None;
        }
        self.spots.insert(field, value.spot());
        Some(tree.clone())
    }

    fn spec(&mut self, block: &Block) -> Entries {
        let mut spec = Entries::new();
        for (&name, value) in &block.spec {
            // Charts are free to give these another form, which then tells us nothing.
            let has_usual_form = match name {
                "externalIPs" | "ipFamilies" => !value.tree().items().is_empty(),
                "loadBalancerIP" | "ipFamilyPolicy" => value.tree().text().is_some(),
                "allocateLoadBalancerNodePorts" => value.switch().is_some(),
                _ => true,
            };
            if has_usual_form && let Some(tree) = self.take(format!("spec.{name}"), value) {
                spec.insert(name.into(), tree);
            }
        }
        spec
    }

    fn annotations(&mut self, block: &Block) -> Entries {
        let mut maps = Vec::from_iter(&block.annotations);
        if self.certainty == Certainty::Fragment {
            maps.extend(&block.other_annotations);
        }
        let mut annotations = Entries::new();
        for map in maps {
            blocks::for_each_annotation(map, |key, value| {
                if blocks::is_relevant_annotation(key)
                    && let Some(tree) = self.take(annotation::path(key), value)
                {
                    annotations.insert(key.into(), tree);
                }
            });
        }
        annotations
    }

    /// The chart names the ports, and may add some.
    fn leave_out_unknown_ports(&mut self, block: &Block, annotations: &mut Entries) {
        let numbers = || block.ports.iter().filter_map(|port| port.number.as_ref());
        let is_known = |item: &str| {
            self.certainty != Certainty::Fragment && numbers().any(|it| it.0.to_string() == item)
        };
        let written = annotations.get(annotation::PORTS).and_then(Tree::text);
        if !annotation::port_items(written.unwrap_or_default()).all(is_known) {
            annotations.remove(annotation::PORTS);
            self.restricts_unknown_ports = true;
            let phrase = "it restricts only some ports, and the values do not tell which";
            self.assumptions.push(phrase.into());
        }
    }

    /// `None` if nothing in the block concerns outsiders.
    fn service_type(
        &mut self,
        block: &Block,
        spec: &Entries,
        annotations: &Entries,
    ) -> Option<Tree> {
        let has_ranges = block.spec.keys().any(|it| blocks::is_ranges(it));
        let is_for_a_balancer = |key: &CompactString| {
            key == annotation::LEGACY_RANGES
                || balancer_address::ANNOTATIONS.contains(&key.as_str())
        };
        let is_annotated = !annotations.is_empty() || !self.unresolved.is_empty();
        let is_of_interest = has_ranges || is_annotated || spec.contains_key("externalIPs");
        if let Some((kind, value)) = &block.kind
            && self.take("spec.type".into(), value).is_some()
        {
            let is_inside_only = matches!(*kind, "ClusterIP" | "ExternalName");
            return (is_of_interest || !is_inside_only)
                .then(|| Tree::of_text(value.tree().line, kind));
        }
        let seems_a_balancer = block.kind.is_some()
            || has_ranges
            || block.spec.contains_key("loadBalancerIP")
            || annotations.keys().any(is_for_a_balancer)
            || (is_of_interest && blocks::is_named_for_a_service(&block.place.path));
        self.is_type_assumed = true;
        let is_worth_checking = is_of_interest && self.certainty == Certainty::Fragment;
        self.assumptions
            .push("its type is taken to be LoadBalancer".into());
        (seems_a_balancer || is_worth_checking)
            .then(|| Tree::of_text(self.spot.line, "LoadBalancer"))
    }

    fn ports(&mut self, block: &Block) -> Tree {
        let line = self.spot.line;
        // Charts leave a NodePort out of a Service that cannot have one.
        let has_node_ports = !matches!(block.kind, Some(("ClusterIP", _)));
        let mut ports = Vec::new();
        for (
            index,
            Port {
                number,
                node_port,
                protocol,
            },
        ) in block.ports.iter().enumerate()
        {
            let mut fields = vec![("protocol", Tree::of_text(line, protocol))];
            let node_port = if has_node_ports {
                node_port.as_ref()
            } else {
                None
            };
            for (name, written) in [("port", number.as_ref()), ("nodePort", node_port)] {
                if let Some((number, value)) = written {
                    (self.spots).insert(format!("spec.ports[{index}].{name}"), value.spot());
                    fields.push((name, integer(value.tree().line, *number)));
                }
            }
            if number.is_none() {
                fields.push(("port", integer(line, STAND_IN_PORT + index as i64)));
            }
            ports.push(Tree::of_entries(line, fields));
        }
        if ports.is_empty() {
            ports.push(Tree::of_entries(
                line,
                [("port", integer(line, STAND_IN_PORT))],
            ));
        }
        Tree::of_items(line, ports)
    }
}

/// Only those that the values add, since the chart's own are not known.
fn labels(block: &Block) -> Tree {
    let line = block.place.tree().line;
    let labels = block.labels.iter().flat_map(Merged::fields);
    let as_text = |(key, value): (&str, Merged)| match &value.tree().value {
        Value::Scalar(text, _) => Some((CompactString::from(key), Tree::of_text(line, text))),
        _ => None,
    };
    Tree::of_entries(line, labels.filter_map(as_text))
}

fn integer(line: usize, number: i64) -> Tree {
    let value = Value::Scalar(number.to_string().into(), Scalar::Integer(number));
    Tree { line, value }
}
