//! The faults that show only between objects, once all of them have been read.

use foldhash::HashSet;
use ipnet::IpNet;

use super::open_doors::OpenDoors;
use super::subject::Subject;
use super::tally::Tally;
use super::{Args, limits, migration, overridden};
use crate::cli::repository::balancer_address::{self, AskedAddresses, INGRESS};
use crate::cli::repository::{Certainty, Sketch};
use crate::cli::selectors::Selectable;
use crate::model::{
    AddressSet, Change, Family, Kind, Object, ObjectId, PRIVATE_NETWORKS, Parsed, PerFamily,
    Problem, Ranges, Reason, parse_address,
};
use crate::plan::{Cluster, Settings};
use crate::source::files::{Cursor, Located, Tree, Value, unquoted};

/// A finding here names one of these, or something inside it. The rest of an object's text is
/// dropped, so that a large input need not stay in memory.
const KEPT_FIELDS: [&str; 21] = [
    "metadata",
    "annotations",
    "spec",
    "type",
    "ports",
    "clusterIP",
    "clusterIPs",
    "externalIPs",
    "loadBalancerIP",
    "loadBalancerSourceRanges",
    "status",
    "loadBalancer",
    "ingress",
    "parts",
    "deny",
    "allow",
    "defaultAllow",
    "except",
    "scope",
    "namespaceSelector",
    "serviceSelector",
];

/// A Service, list or policy that findings are made on.
struct Judged {
    subject: Subject,
    kind: Kind,
    id: ObjectId,
    tree: Tree,
}

pub struct Relations<'a> {
    args: &'a Args,
    judged: Vec<Judged>,
    objects: Vec<Parsed>,
    /// The kinds that the cluster would not list, or of which the files hold more than was read.
    unread: HashSet<Kind>,
    /// A cloud's load balancers may probe the nodes. Only a cluster can show that none does.
    pub may_be_probed: bool,
    pod_network: Vec<IpNet>,
    node_network: Vec<IpNet>,
    service_network: Vec<IpNet>,
}

impl<'a> Relations<'a> {
    pub fn new(args: &'a Args) -> Self {
        Self {
            args,
            judged: Vec::new(),
            objects: Vec::new(),
            unread: HashSet::default(),
            may_be_probed: !args.cluster,
            pod_network: args.cluster_cidr.clone(),
            node_network: Vec::new(),
            service_network: args.service_cidr.clone(),
        }
    }

    pub fn add(&mut self, subject: &Subject, mut parsed: Parsed, tree: &Tree) {
        if let Some(Object::Service(service)) = &mut parsed.object {
            if let Some(asked) = AskedAddresses::of(&Cursor::root(tree)) {
                service.load_balancer_ips = asked.addresses.into();
            }
            if let Subject::Values(sketch) = subject
                && (sketch.certainty != Certainty::Released || !sketch.has_ports)
            {
                Sketch::drop_claims(service);
            }
        }
        if let Some(Object::Service(_) | Object::List(_) | Object::Policy(_)) = parsed.object {
            self.judged.push(Judged {
                subject: subject.clone(),
                kind: parsed.kind,
                id: parsed.id.clone(),
                tree: pruned(tree),
            });
        }
        self.add_context(parsed);
    }

    /// Adds an object that others are judged against, and that gets no finding itself.
    pub fn add_context(&mut self, mut parsed: Parsed) {
        match &parsed.object {
            Some(Object::ServiceCidr(networks)) => self.service_network.extend(networks),
            Some(Object::Node(node)) => {
                let networks = Family::ALL.map(|family| node.pod_cidrs[family]);
                self.pod_network.extend(networks.into_iter().flatten());
                self.node_network.extend(node.primary_networks());
            }
            None | Some(Object::Slices(_)) => {}
            Some(_) => {
                parsed.problems.clear();
                self.objects.push(parsed);
            }
        }
    }

    pub fn mark_unread(&mut self, kind: Kind) {
        self.unread.insert(kind);
    }

    pub fn holds(&self, kind: Kind) -> bool {
        self.objects.iter().any(|it| it.kind == kind)
    }

    pub fn judge(mut self, findings: &mut Tally, notes: &mut Vec<String>) {
        // An application's repository names the lists that another team keeps.
        let knows_lists = self.knows_all(Kind::SourceRangeList);
        let whole_kinds = Vec::from_iter(Kind::ALL.into_iter().filter(|&it| self.knows_all(it)));
        let cluster = self.take_cluster();
        let selectable = Selectable::new(&cluster);
        let networks = [
            ("pod", &self.pod_network),
            ("Service", &self.service_network),
        ];
        let networks = networks.map(|(name, ranges)| {
            let set = |family| AddressSet::new(family, ranges.iter().copied());
            (name, PerFamily::from_fn(set))
        });
        let mut migration = migration::Comparison::new(&cluster);
        let (open_doors, cluster_sources) =
            (OpenDoors::new(&cluster), self.possible_cluster_sources());
        let mut has_unchecked_names = false;
        for Judged {
            subject,
            kind,
            id,
            tree,
        } in &self.judged
        {
            let root = Cursor::root(tree);
            let mut found = Vec::new();
            let mut problems = cluster.problems(*kind, id);
            if let Some(service) = cluster.service(id).filter(|_| *kind == Kind::Service) {
                found.extend(addresses_in_networks(&networks, &root));
                found.extend(limits::of_service(&cluster, id, &root));
                problems = planning_problems(&cluster, id, &root);
                problems.extend(overridden::ranges(&cluster, &cluster_sources, id, service));
                if self.args.cluster {
                    let differences = migration.differences(id, service, &root);
                    problems.extend(differences.surprises);
                    findings.add_notes(subject, root.locate(differences.asked_for));
                }
            }
            if *kind == Kind::SourceRangePolicy {
                let is_harmless = |it: &mut Problem| {
                    it.reason == Reason::RefusesNodeNetwork && !self.may_be_probed
                };
                let harmless = problems.extract_if(.., is_harmless).collect();
                findings.add_notes(subject, root.locate(harmless));
                problems.extend(open_doors.of_policy(&id.name));
                let policy = cluster.objects().policy(&id.name);
                for idle in policy.iter().flat_map(|it| selectable.idle_selectors(it)) {
                    if idle
                        .depends_on
                        .iter()
                        .all(|kind| whole_kinds.contains(kind))
                    {
                        problems.push(idle.problem);
                    } else {
                        notes.push(idle.as_doubt(&id.name));
                    }
                }
            }
            let count = problems.len();
            problems.retain(|it| knows_lists || it.reason != Reason::MissingList);
            has_unchecked_names |= problems.len() < count;
            found.extend(root.locate(problems).map(|it| at_named_item(it, &root)));
            findings.add(subject, found);
        }
        if has_unchecked_names {
            notes.push("no SourceRangeList was read, so the names of lists are not checked".into());
        }
    }

    /// Files that hold some objects of a kind are taken to hold them all.
    fn knows_all(&self, kind: Kind) -> bool {
        !self.unread.contains(&kind) && (self.args.cluster || self.holds(kind))
    }

    /// Where the pods' or the nodes' network is not known, it may be any private one.
    fn possible_cluster_sources(&self) -> Ranges {
        let are_known = !self.pod_network.is_empty() && !self.node_network.is_empty();
        let guessed = PRIVATE_NETWORKS.iter().filter(|_| !are_known);
        Ranges::new(
            self.pod_network
                .iter()
                .chain(&self.node_network)
                .chain(guessed)
                .copied(),
        )
    }

    fn take_cluster(&mut self) -> Cluster {
        let settings = Settings {
            source_range_mode: self.args.source_range_mode,
            node_cidrs: self.node_network.clone(),
            ..Settings::default()
        };
        // In order of precedence, each claim to a frontend joins the end of its queue.
        self.objects.sort_by_cached_key(|parsed| {
            let created = match &parsed.object {
                Some(Object::Service(service)) => {
                    Some((service.created.is_none(), service.created))
                }
                _ => None,
            };
            (created, parsed.id.clone())
        });
        let mut cluster = Cluster::new(settings, true, jiff::Timestamp::now());
        cluster.apply(self.objects.drain(..).map(Change::Apply));
        cluster
    }
}

fn pruned(tree: &Tree) -> Tree {
    if !matches!(tree.value, Value::Map(_)) {
        return tree.clone();
    }
    let is_kept = |key: &str| KEPT_FIELDS.contains(&key) || is_kept_annotation(key);
    let kept = tree.entries().iter().filter(|(key, _)| is_kept(key));
    Tree {
        line: tree.line,
        value: Value::Map(kept.map(|(key, it)| (key.clone(), pruned(it))).collect()),
    }
}

fn is_kept_annotation(key: &str) -> bool {
    key.starts_with("kube-sluice/")
        || key.ends_with("/load-balancer-source-ranges")
        || balancer_address::ANNOTATIONS.contains(&key)
}

/// What the daemon would report of the Service beyond its own text, with fields as written.
fn planning_problems(cluster: &Cluster, id: &ObjectId, root: &Cursor) -> Vec<Problem> {
    let own = cluster
        .firewall()
        .restricted(id)
        .map_or(&[][..], |it| &it.problems);
    let mut problems = cluster.plan(id).problems;
    // Balancing depends on endpoints, which manifests seldom hold.
    problems.retain(|it| it.reason != Reason::BalancingDegraded && !own.contains(it));
    let asked = AskedAddresses::of(root);
    for problem in &mut problems {
        if let (INGRESS, Some(asked)) = (problem.field.as_str(), &asked) {
            problem.field.clone_from(&asked.place.path);
        } else if problem.field == "spec.clusterIPs" && root.follow(&problem.field).tree.is_none() {
            problem.field = "spec.clusterIP".into();
        }
    }
    problems
}

/// A problem with one name in a list of names belongs on that name's line.
fn at_named_item(mut found: Located, root: &Cursor) -> Located {
    if found.problem.reason == Reason::MissingList {
        let name = found.problem.value.as_deref().map(unquoted);
        let mut items = root.follow(&found.problem.field).items();
        if let Some(item) = items.find(|item| item.text() == name.as_deref()) {
            (found.line, found.problem.field) = (item.line, item.path);
        }
    }
    found
}

fn addresses_in_networks<'t>(
    networks: &[(&str, PerFamily<AddressSet>)],
    root: &Cursor<'t>,
) -> Vec<Located> {
    let ingresses = root.follow(INGRESS).items().map(|item| item.field("ip"));
    let places = ingresses.chain(root.follow("spec.externalIPs").items());
    let with_address = |place: Cursor<'t>| Some((parse_address(place.text()?)?, place));
    let mut addresses = Vec::from_iter(places.filter_map(with_address));
    if let Some(asked) = AskedAddresses::of(root) {
        addresses.extend(asked.addresses.iter().map(|&it| (it, asked.place.clone())));
    }
    let mut found = Vec::new();
    for (address, place) in addresses {
        for (name, network) in networks {
            if network[Family::of(address)].contains(address) {
                found.push(place.problem(
                    Reason::AddressInClusterNetwork,
                    format!("lies in the {name} network, where it can take a {name}'s traffic"),
                    "use an address outside the cluster's networks",
                ));
            }
        }
    }
    found
}
