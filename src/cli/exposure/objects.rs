//! The objects that decide exposure, from a cluster or from files.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, bail};
use foldhash::HashSet;
use http::StatusCode;
use serde_json::{Value, json};

use crate::cli::output::{abridged, counted};
use crate::cli::repository::{self, Exclusions, Found};
use crate::client;
use crate::model::{Kind, ObjectId, Parsed, Severity, inspect};
use crate::source::api::{self, ClusterArgs};
use crate::source::files::{Document, Fault};

/// Policies come before Namespaces and Nodes, which matter only if there are any policies.
const KINDS: [Kind; 5] = [
    Kind::Service,
    Kind::SourceRangeList,
    Kind::SourceRangePolicy,
    Kind::Namespace,
    Kind::Node,
];
const PROXY_LABEL: &str = "service.kubernetes.io/service-proxy-name";

pub struct Objects {
    /// For an object that names none.
    namespace: String,
    all: BTreeMap<(Kind, ObjectId), Known>,
    /// Why Namespaces could not be listed.
    namespaces_fault: Option<anyhow::Error>,
    notes: Vec<String>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    Present,
    Proposed,
}

pub struct Known {
    pub parsed: Parsed,
    /// A Service's labels, `spec` and `status`, which say more than the daemon needs to know.
    pub json: Value,
}

impl Objects {
    pub fn new(namespace: &str) -> Self {
        Self {
            namespace: namespace.into(),
            all: BTreeMap::new(),
            namespaces_fault: None,
            notes: Vec::new(),
        }
    }

    /// A kind that cannot be read is an error, since an answer without it would mislead.
    pub async fn from_cluster(access: &ClusterArgs, only: Option<&str>) -> anyhow::Result<Self> {
        let client = access.client().await?;
        let mut objects = Self::new(only.unwrap_or(client.default_namespace()));
        for kind in KINDS {
            if kind == Kind::Node && !objects.has_policies() {
                continue;
            }
            let mut added = Ok(());
            let namespace = only.filter(|_| kind.is_namespaced());
            let listed = api::for_each_item(&client, kind, namespace, |json| {
                if added.is_ok() {
                    added = serde_json::from_slice(json).and_then(|it| objects.insert(kind, it));
                }
            });
            if let Err(error) = listed.await {
                let code = (error.downcast_ref::<client::Fault>()).and_then(client::Fault::code);
                match kind {
                    Kind::Service => return Err(error),
                    Kind::Namespace => objects.namespaces_fault = Some(error),
                    Kind::Node => objects.notes.push(format!(
                        "Nodes cannot be listed, so no policy is checked against their network: {error:#}"
                    )),
                    _ if code == Some(StatusCode::NOT_FOUND) => {}
                    _ => return Err(error),
                }
            }
            added.with_context(|| format!("cannot read a {}", kind.name()))?;
        }
        objects.vet()?;
        Ok(objects)
    }

    /// Each object replaces any that is known already, as applying it would.
    pub fn read_files(
        &mut self,
        paths: &[PathBuf],
        exclusions: &Exclusions,
        purpose: Purpose,
    ) -> anyhow::Result<()> {
        let (mut outcome, mut patches) = (Ok(()), 0);
        let (mut seen, mut repeated) = (HashSet::default(), Vec::new());
        let templates = repository::read(paths, exclusions, |origin, found| {
            let added = match found {
                Found::Object(document) if KINDS.contains(&document.kind) => {
                    self.apply(&document, &mut seen, &mut repeated)
                }
                Found::Object(_) => Ok(()),
                Found::Patch(_) => {
                    patches += 1;
                    Ok(())
                }
                Found::Fault(fault) => Err(fault),
            };
            if let (Ok(()), Err(fault)) = (&outcome, added) {
                outcome = Err(anyhow!(fault.in_file(Path::new(&*origin.file))));
            }
        })?;
        outcome?;
        let on_patches = "kustomize patches are not applied; pipe `kustomize build` instead";
        let mut unrendered = Vec::from_iter(repository::note_on_templates(&templates));
        unrendered.extend((patches > 0).then(|| on_patches.into()));
        // A verdict on a part of a change could let the rest open something unseen.
        if let Some(note) = unrendered.first().filter(|_| purpose == Purpose::Proposed) {
            bail!("the proposed manifests must be rendered: {note}");
        }
        self.notes.extend(unrendered);
        self.note(&repeated, "the first definition is used of");
        self.vet()
    }

    /// Of several definitions in the files, the first counts, as it does for the daemon.
    fn apply(
        &mut self,
        document: &Document,
        seen: &mut HashSet<(Kind, ObjectId)>,
        repeated: &mut Vec<String>,
    ) -> Result<(), Fault> {
        let (kind, mut id) = (document.kind, document.inspect()?.id);
        let unreadable =
            |error: serde_json::Error| Fault::at(document.tree.line, error.to_string());
        let mut json = serde_json::to_value(&document.tree).map_err(unreadable)?;
        if let Some(metadata) = json["metadata"].as_object_mut()
            && kind.is_namespaced()
            && metadata.get("namespace").is_none_or(Value::is_null)
        {
            metadata.insert("namespace".into(), json!(self.namespace));
            id.namespace = self.namespace.as_str().into();
        }
        if !seen.insert((kind, id.clone())) {
            repeated.push(format!("{} {id}", kind.name()));
            return Ok(());
        }
        if let Some(old) = self.all.get(&(kind, id)).filter(|_| kind == Kind::Service) {
            keep_allocations(&old.json, &mut json);
        }
        self.insert(kind, json).map_err(unreadable)
    }

    fn insert(&mut self, kind: Kind, mut json: Value) -> serde_json::Result<()> {
        let parsed = inspect(kind, &serde_json::to_vec(&json)?)?;
        if kind != Kind::Service {
            json = Value::Null;
        } else if let Some(metadata) = json["metadata"].as_object_mut() {
            metadata.remove("managedFields");
        }
        let key = (kind, parsed.id.clone());
        self.all.insert(key, Known { parsed, json });
        Ok(())
    }

    fn has_policies(&self) -> bool {
        (self.all.keys()).any(|(kind, _)| *kind == Kind::SourceRangePolicy)
    }

    fn vet(&mut self) -> anyhow::Result<()> {
        let has_policies = self.has_policies();
        match self.namespaces_fault.take_if(|_| has_policies) {
            Some(fault) => Err(fault.context("policies may select Namespaces by their labels")),
            None => Ok(()),
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = &Known> {
        self.all.values()
    }

    fn note(&mut self, names: &[String], lead: &str) {
        let (count, first) = (counted(names.len(), "object"), abridged(names, names.len()));
        (self.notes).extend((!names.is_empty()).then(|| format!("{lead} {count}: {first}")));
    }

    /// Sentences about what the report leaves out.
    pub fn notes(mut self) -> Vec<String> {
        let names = |chosen: fn(&Known) -> bool| -> Vec<_> {
            let name = |it: &Known| format!("{} {}", it.parsed.kind.name(), it.parsed.id);
            self.iter().filter(|it| chosen(it)).map(name).collect()
        };
        let foreign = names(|it| it.json["metadata"]["labels"].get(PROXY_LABEL).is_some());
        let faulty = names(|it| {
            (it.parsed.problems.iter()).any(|it| it.reason.severity() == Severity::Error)
        });
        self.note(
            &foreign,
            "another proxy serves, and this report leaves out,",
        );
        self.note(&faulty, "`kube-sluice check` has errors to report in");
        self.notes
    }
}

/// The API server keeps what it has allocated to a Service, though a new manifest leaves it out.
fn keep_allocations(old: &Value, new: &mut Value) {
    if !new["spec"].is_object() || !new["metadata"].is_object() {
        return;
    }
    new["metadata"]["creationTimestamp"] = old["metadata"]["creationTimestamp"].clone();
    let kind = new["spec"]["type"]
        .as_str()
        .unwrap_or("ClusterIP")
        .to_owned();
    if kind == "LoadBalancer" && !old["status"].is_null() {
        new["status"] = old["status"].clone();
    }
    let (old, spec) = (&old["spec"], &mut new["spec"]);
    let keeps_families =
        spec["ipFamilyPolicy"].is_null() || spec["ipFamilyPolicy"] == old["ipFamilyPolicy"];
    for field in ["clusterIP", "clusterIPs", "ipFamilies"] {
        if spec[field].is_null() && keeps_families {
            spec[field] = old[field].clone();
        }
    }
    if spec["ipFamilies"].is_null() && spec["ipFamilyPolicy"] == "SingleStack" {
        spec["ipFamilies"] = json!([old["ipFamilies"][0].as_str().unwrap_or("IPv4")]);
    }
    if kind != "LoadBalancer" && kind != "NodePort" {
        return;
    }
    let key = |port: &Value| {
        (
            port["port"].as_u64(),
            port["protocol"].as_str().unwrap_or("TCP").to_owned(),
        )
    };
    let old_ports = old["ports"].as_array().into_iter().flatten();
    let node_ports: BTreeMap<_, _> = old_ports.map(|it| (key(it), &it["nodePort"])).collect();
    for port in spec["ports"].as_array_mut().into_iter().flatten() {
        // A manifest that sets the field to null does remove the NodePort.
        if let Some(&node_port) = node_ports.get(&key(port))
            && let Some(fields) = port.as_object_mut()
        {
            fields.entry("nodePort").or_insert(node_port.clone());
        }
    }
}
