//! Checks each object as it is read.

use std::collections::hash_map::Entry;
use std::path::Path;
use std::rc::Rc;

use foldhash::{HashMap, HashSet};
use ipnet::IpNet;

use super::relations::Relations;
use super::report::{Finding, Report};
use super::rules::{self, Form};
use super::{Args, advice};
use crate::cli::repository::{Allocator, Found, Origin, Patch};
use crate::model::{Family, Kind, Object, ObjectId, Parsed, Problem, Reason, Severity};
use crate::source::files::{Cursor, Document, Fault, Located, place, slips};

/// A file and a line in it.
type Definition = (Rc<Origin>, usize);

pub struct Survey<'a> {
    args: &'a Args,
    findings: Vec<Finding>,
    notes: Vec<String>,
    objects: usize,
    allocator: Allocator,
    /// For each object, its definitions that are not duplicates of each other.
    definitions: HashMap<(Kind, ObjectId), Vec<Definition>>,
    pub relations: Relations<'a>,
}

/// How an object stands to others of its kind and name.
enum Standing {
    First,
    /// Another kustomization has one too.
    Variant,
    Duplicate(Located),
}

impl<'a> Survey<'a> {
    pub fn new(args: &'a Args) -> Self {
        Self {
            args,
            findings: Vec::new(),
            notes: Vec::new(),
            objects: 0,
            allocator: Allocator::default(),
            definitions: HashMap::default(),
            relations: Relations::new(args),
        }
    }

    /// What comes from a cluster has no origin.
    pub fn add(&mut self, origin: Option<&Rc<Origin>>, found: Found) {
        let outcome = match found {
            Found::Object(document) => self.add_object(origin, &document),
            Found::Patch(patch) => self.add_patch(origin, &patch),
            Found::Fault(fault) => Err(fault),
        };
        if let Err(Fault { line, message }) = outcome {
            let found = Located {
                line: line.unwrap_or(0),
                problem: Problem::new(Reason::Undecodable, "", message),
            };
            self.findings.push(Finding::new(origin, None, found));
        }
    }

    pub fn note(&mut self, note: Option<String>) {
        self.notes.extend(note);
    }

    pub fn finish(mut self) -> Report {
        self.relations.judge(&mut self.findings, &mut self.notes);
        Report::new(self.findings, self.notes, self.objects, self.args)
    }

    fn add_object(
        &mut self,
        origin: Option<&Rc<Origin>>,
        document: &Document,
    ) -> Result<(), Fault> {
        // Every application's folder may hold its Namespace. Only its labels matter here.
        if document.kind == Kind::Namespace {
            let (mut parsed, root) = (document.inspect()?, Cursor::root(&document.tree));
            let slips = slips(&parsed, &root);
            let mut found = Vec::from_iter(root.locate(std::mem::take(&mut parsed.problems)));
            add_unless_faulted(&mut found, slips);
            self.record(origin, (parsed.kind, &parsed.id), found);
            self.relations.add_context(parsed);
            return Ok(());
        }
        let form = origin.map_or(Form::Stored, |_| Form::Manifest);
        let (parsed, mut found) = self.judge(document, form)?;
        let (kind, id, root) = (parsed.kind, parsed.id.clone(), Cursor::root(&document.tree));
        if let Some(Object::Service(service)) = &parsed.object {
            advice::on_bypasses(&id, service, &root, &mut found);
        }
        match origin.map_or(Standing::First, |it| self.standing(&parsed, it, &root)) {
            Standing::First => self.relations.add(origin, parsed, &document.tree),
            Standing::Variant => {}
            Standing::Duplicate(duplicate) => found.push(duplicate),
        }
        self.record(origin, (kind, &id), found);
        Ok(())
    }

    /// Only the fields that a patch sets can be at fault. It is no object, so it clashes with none.
    fn add_patch(&mut self, origin: Option<&Rc<Origin>>, patch: &Patch) -> Result<(), Fault> {
        let (Parsed { kind, mut id, .. }, mut found) = self.judge(&patch.document, Form::Patch)?;
        found.retain(|it| patch.sets(&it.problem.field));
        id.name = patch.name.clone().unwrap_or_default();
        self.record(origin, (kind, &id), found);
        Ok(())
    }

    /// The object, and the faults that show in it alone.
    fn judge(&mut self, document: &Document, form: Form) -> Result<(Parsed, Vec<Located>), Fault> {
        let (mut parsed, root) = (document.inspect()?, Cursor::root(&document.tree));
        self.objects += 1;
        if let Some(namespace) = &self.args.namespace
            && parsed.kind.is_namespaced()
            && root.follow("metadata.namespace").tree.is_none()
        {
            parsed.id.namespace = namespace.into();
        }
        let slips = match form {
            Form::Manifest => slips(&parsed, &root),
            Form::Stored | Form::Patch => Vec::new(),
        };
        let mut found: Vec<_> = root.locate(std::mem::take(&mut parsed.problems)).collect();
        add_unless_faulted(&mut found, rules::judge(parsed.kind, &root, form));
        add_unless_faulted(&mut found, slips);
        if let Some(Object::Service(service)) = &mut parsed.object {
            let primary = self.args.service_cidr.first().map(IpNet::addr);
            let fallback = (form != Form::Patch).then(|| primary.map_or(Family::V4, Family::of));
            (self.allocator).give_cluster_ips(service, &root.field("spec"), fallback);
            advice::on_ranges(service, self.args.source_range_mode, &root, &mut found);
        }
        Ok((parsed, found))
    }

    fn standing(&mut self, parsed: &Parsed, origin: &Rc<Origin>, root: &Cursor) -> Standing {
        let definition = (origin.clone(), root.line);
        let others = match self.definitions.entry((parsed.kind, parsed.id.clone())) {
            Entry::Occupied(others) => others.into_mut(),
            Entry::Vacant(none) => {
                none.insert(vec![definition]);
                return Standing::First;
            }
        };
        let Some((other, line)) = others.iter().find(|it| !it.0.is_built_apart_from(origin)) else {
            others.push(definition);
            return Standing::Variant;
        };
        let other = place(Path::new(&*other.file), Some(*line));
        let (name, message) = (
            root.follow("metadata.name"),
            format!("is already defined at {other}"),
        );
        Standing::Duplicate(name.problem(Reason::DuplicateObject, message, "remove or rename one"))
    }

    fn record(
        &mut self,
        origin: Option<&Rc<Origin>>,
        object: (Kind, &ObjectId),
        found: Vec<Located>,
    ) {
        let findings = found
            .into_iter()
            .map(|it| Finding::new(origin, Some(object), it));
        self.findings.extend(findings);
    }
}

/// The model and Kubernetes' rules overlap. An error says all that need be said of its field, and
/// the model's comes first.
fn add_unless_faulted(found: &mut Vec<Located>, mut more: Vec<Located>) {
    let is_error = |found: &Located| found.problem.reason.severity() == Severity::Error;
    let faulted = |all: &[Located]| -> HashSet<String> {
        let errors = all.iter().filter(|found| is_error(found));
        errors.map(|found| found.problem.field.clone()).collect()
    };
    let fields = faulted(found);
    more.retain(|found| !fields.contains(&found.problem.field));
    let fields = faulted(&more);
    found.retain(|found| !fields.contains(&found.problem.field));
    found.append(&mut more);
}
