//! `kube-sluice exposure`.

mod cluster;
mod modes;
mod packets;
mod repository;

use std::process::Output;

use serde_json::{Value, json};

use crate::check::repository::Repository;
use crate::rig::*;

const SCOPE: &str = "kube-sluice/source-ranges-scope";

/// An IPv4 load balancer with one port.
fn balancer(name: &str, number: u32) -> Service {
    let service = Service::new(name, number).load_balancer().only(V4);
    service.ports(&[(Protocol::Tcp, 80)])
}

/// Runs it on `present`, with `proposed` as its standard input.
fn run(args: &[&str], present: &[Value], proposed: &[Value]) -> Output {
    let text =
        |objects: &[Value]| -> String { objects.iter().map(|it| format!("{it}\n")).collect() };
    let repository = Repository::new(&format!("=== in.json\n{}", text(present)));
    let args = [&["exposure", "in.json"], args].concat();
    repository.run(&args, text(proposed).as_bytes())
}

#[track_caller]
fn parsed(output: &Output) -> Value {
    serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"))
}

fn report(args: &[&str], objects: &[Value]) -> Value {
    parsed(&run(&[args, &["-o", "json"]].concat(), objects, &[]))
}

/// For each row, the fields at these JSON pointers that are not null, with spaces between them.
fn rows(rows: &Value, pointers: &str) -> Vec<String> {
    let row = |row: &Value| {
        let cells = pointers.split(' ').filter_map(|it| row.pointer(it));
        let cells = cells.filter(|it| !it.is_null());
        let cells = cells.map(|it| it.as_str().map_or_else(|| it.to_string(), str::to_owned));
        Vec::from_iter(cells).join(" ").replace("default/", "")
    };
    rows.as_array().unwrap().iter().map(row).collect()
}

const VERDICT: &str = "/service /kind /reach /sideDoor";
const CHANGE: &str = "/service /kind /before /after /opens/reach /opens/ranges /closes/ranges";

#[test]
fn frontends_come_worst_first_with_their_side_doors() {
    let office = ["192.0.2.0/24"];
    let proxied =
        json!({"status": {"loadBalancer": {"ingress": [{"ip": "172.20.9.9", "ipMode": "Proxy"}]}}});
    let named = json!({"status": {"loadBalancer": {"ingress": [{"hostname": "lb.example"}]}}});
    let sealed = |name, number| balancer(name, number).annotation(SCOPE, "all");
    let services = [
        sealed("closed", 1).annotation(ALLOW_LISTS, "missing"),
        balancer("doors", 2).with_external_ips().ranges(office),
        Service::new("inner", 3),
        sealed("most", 4).annotation("kube-sluice/deny-source-ranges", "192.0.2.0/24"),
        balancer("named", 305).patch(named),
        balancer("proxied", 306).ranges(office).patch(proxied),
        sealed("safe", 7).ranges(office),
    ];
    let objects = services.map(|it| it.json());
    let report = report(&[], &objects);
    let expected = [
        "doors external-ip everyone unguarded-external-ip",
        "doors node-port everyone unguarded-node-port",
        "named load-balancer everyone",
        "proxied load-balancer not-enforced proxying-load-balancer",
        "most load-balancer all-but-listed",
        "most node-port all-but-listed",
        "doors load-balancer listed",
        "safe load-balancer listed",
        "safe node-port listed",
        "closed load-balancer nobody",
        "closed node-port nobody",
    ];
    assert_eq!(rows(&report["frontends"], VERDICT), expected);
    let expected = json!({
        "service": "default/doors", "kind": "load-balancer", "family": "IPv4",
        "address": "172.20.0.2", "hostname": null, "protocol": "TCP", "port": 80, "servicePort": 80,
        "reach": "listed", "ranges": office, "rangeCount": 1, "sideDoor": null,
        "why": ["its own ranges"], "rules": [], "limits": [],
    });
    assert_eq!(report["frontends"][6], expected);

    let text = String::from_utf8(run(&[], &objects, &[]).stdout).unwrap();
    for part in [
        "all but 192.0.2.0/24",
        "lb.example:80/TCP",
        "*:30020/TCP",
        "missing (missing)",
    ] {
        assert!(text.contains(part), "{text}");
    }
    assert!(
        text.ends_with("11 frontends: 3 open to everyone, 3 side doors\n"),
        "{text}"
    );
    let code = |objects| run(&["--strict"], objects, &[]).status.code();
    assert_eq!([code(&objects), code(&objects[6..])], [Some(1), Some(0)]);
}

#[test]
fn a_family_that_a_list_leaves_out_is_a_side_door_unless_the_mode_closes_it() {
    let dual = Service::new("dual", 300)
        .load_balancer()
        .ranges(["192.0.2.0/24"]);
    let objects = [dual.ports(&[(Protocol::Tcp, 80)]).json()];
    let verdicts = |mode| {
        rows(
            &report(&[mode], &objects)["frontends"],
            "/family /reach /sideDoor",
        )
    };
    assert_eq!(
        verdicts("--source-range-mode=strict"),
        ["IPv4 listed", "IPv6 nobody"]
    );
    assert_eq!(
        verdicts("--source-range-mode=kube-proxy"),
        ["IPv6 everyone open-family", "IPv4 listed"]
    );
}

#[test]
fn a_manifest_that_was_never_applied_shows_what_it_will_be_given() {
    let mut service = crate::check::cases::balancer("web");
    let shown = |service: &Value| {
        let report = report(&[], std::slice::from_ref(service));
        rows(&report["frontends"], "/kind /address /port /reach")
    };
    assert_eq!(
        shown(&service),
        ["node-port everyone", "load-balancer 443 listed"]
    );
    service["spec"]["allocateLoadBalancerNodePorts"] = json!(false);
    service["spec"]["loadBalancerIP"] = json!("192.0.2.1");
    assert_eq!(shown(&service), ["load-balancer 192.0.2.1 443 listed"]);
}

#[test]
fn from_names_the_list_and_the_policy_that_decide() {
    let objects = [
        list("corporate", &["192.0.2.0/24"]),
        list("feed", &["192.0.2.66"]),
        policy("edge", json!({"deny": ["feed"]})),
        policy(
            "inner",
            json!({"allow": ["corporate"], "serviceSelector": {"matchLabels": {"tier": "inner"}}}),
        ),
        balancer("admin", 301)
            .patch(json!({"metadata": {"labels": {"tier": "inner"}}}))
            .json(),
        balancer("shop", 302).json(),
    ];
    let verdicts = |from| {
        let report = report(&["--from", from], &objects);
        [
            rows(&report["frontends"], "/service"),
            rows(&report["refused"], "/service /why/0"),
        ]
    };
    assert_eq!(verdicts("192.0.2.7"), [vec!["shop", "admin"], vec![]]);
    let refusal = "admin policy inner allows only corporate";
    assert_eq!(verdicts("203.0.113.7"), [["shop"], [refusal]]);
    let refusals = vec![
        "shop policy edge denies feed",
        "admin policy edge denies feed",
    ];
    assert_eq!(verdicts("192.0.2.66"), [vec![], refusals]);
}

#[test]
fn a_proposal_is_compared_with_what_is_there() {
    let web = balancer("web", 301).annotation(ALLOW_LISTS, "office");
    let present = [
        list("office", &["192.0.2.0/24"]),
        web.json(),
        balancer("shop", 302).json(),
    ];
    let changes = |more: &[&str], proposed: &[Value]| {
        let args = [&["--proposed=-", "--strict", "-o=json"], more].concat();
        let output = run(&args, &present, proposed);
        (
            rows(&parsed(&output)["changes"], CHANGE),
            output.status.code().unwrap(),
        )
    };
    assert_eq!(changes(&[], &present), (vec![], 0));

    let moved = [list("office", &["192.0.2.0/25", "198.51.100.7"])];
    let expected =
        r#"web load-balancer listed listed listed ["198.51.100.7/32"] ["192.0.2.128/25"]"#;
    assert_eq!(changes(&[], &moved), (vec![expected.into()], 1));
    assert_eq!(changes(&["--from=192.0.2.7"], &moved), (vec![], 0));

    let expected = r#"web load-balancer listed everyone all-but-listed ["192.0.2.0/24"]"#;
    assert_eq!(
        changes(&[], &[balancer("web", 301).json()]),
        (vec![expected.into()], 1)
    );

    let expected = r#"shop load-balancer everyone listed ["192.0.2.0/24"]"#;
    let default = [policy("default", json!({"defaultAllow": ["office"]}))];
    assert_eq!(changes(&[], &default), (vec![expected.into()], 0));

    let expected = r#"new load-balancer everyone everyone ["0.0.0.0/0"]"#;
    assert_eq!(
        changes(&[], &[balancer("new", 303).json()]),
        (vec![expected.into()], 1)
    );
}

#[test]
fn input_that_cannot_be_read_gives_no_report() {
    let repository =
        Repository::new("=== broken.yaml\na: [\n=== none.yaml\n=== t.yaml\na: {{ .A }}\n");
    for (args, cause) in [
        (&["broken.yaml"][..], "broken.yaml:"),
        (&["-"], "holds no objects"),
        (&["none.yaml", "--proposed=t.yaml"], "must be rendered"),
        (&["none.yaml", "--proposed=-"], "holds no objects"),
        (&["none.yaml", "--kubeconfig=x"], "--proposed"),
        (&["none.yaml", "--from=office"], "not one IP address"),
    ] {
        let output = repository.run(&[&["exposure"], args].concat(), b"");
        assert_eq!((output.status.code(), output.stdout.len()), (Some(2), 0));
        assert!(
            String::from_utf8_lossy(&output.stderr).contains(cause),
            "{output:?}"
        );
    }
}

#[test]
fn a_policy_for_load_balancers_alone_has_its_open_doors_named() {
    let with = |spec| {
        vec![
            balancer("web", 1).with_external_ips().json(),
            list("feed", &["192.0.2.0/24"]),
            policy("edge", spec),
        ]
    };
    let narrow = with(json!({"deny": ["feed"], "scope": "load-balancer"}));
    assert_eq!(
        rows(&report(&[], &narrow)["frontends"], VERDICT),
        [
            "web external-ip everyone unguarded-external-ip",
            "web node-port everyone unguarded-node-port",
            "web cluster-ip everyone unguarded-cluster-ip",
            "web load-balancer all-but-listed",
        ]
    );
    let wide = with(json!({"deny": ["feed"]}));
    assert_eq!(
        rows(&report(&[], &wide)["frontends"], "/reach /sideDoor"),
        ["all-but-listed"; 3]
    );

    let change = parsed(&run(&["--proposed=-", "-o=json"], &narrow, &wide[2..]));
    assert_eq!(
        rows(&change["changes"], "/kind /closes/ranges"),
        ["external-ip", "node-port", "cluster-ip"].map(|kind| format!("{kind} [\"192.0.2.0/24\"]"))
    );
}

#[test]
fn a_policy_that_refuses_the_nodes_network_gets_a_note_unless_it_has_an_exception() {
    let notes = |spec| {
        let addresses = json!([{"type": "InternalIP", "address": "10.0.0.11"}]);
        let node = json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "a"}, "status": {"addresses": addresses}});
        let objects = [
            node,
            balancer("web", 1).json(),
            list("bogons", &["10.0.0.0/8"]),
            policy("edge", spec),
        ];
        report(&[], &objects)["notes"].to_string()
    };
    assert!(notes(json!({"deny": ["bogons"]})).contains("refuses the nodes' own network"));
    assert_eq!(
        notes(json!({"deny": ["bogons"], "except": ["bogons"]})),
        "[]"
    );
}

#[test]
fn files_are_said_to_be_taken_strictly_and_must_hold_the_namespace() {
    let objects = [balancer("web", 1).json()];
    let enforcement = &report(&[], &objects)["enforcement"];
    assert_eq!(
        [&enforcement["basis"], &enforcement["modes"][0]],
        ["assumed", "strict"]
    );
    let text = String::from_utf8(run(&[], &objects, &[]).stdout).unwrap();
    assert!(text.contains("taken to be strict"), "{text}");

    let code = |namespace| run(&["-n", namespace], &objects, &[]).status.code();
    assert_eq!([code("default"), code("typo")], [Some(0), Some(2)]);
}

#[test]
fn each_frontend_has_the_limits_that_cover_it() {
    let web = balancer("web", 1).annotation(crate::floods::CONNECTION_LIMIT, "100");
    let spec = json!({"sourceRateLimit": 20, "scope": "load-balancer"});
    let report = report(&[], &[web.json(), policy("public", spec)]);
    let of = |kind: &str| {
        let mut frontends = report["frontends"].as_array().unwrap().iter();
        frontends.find(|it| it["kind"] == kind).unwrap()
    };
    let limits = |kind| rows(&of(kind)["limits"], "/kind /value");
    assert_eq!(limits("load-balancer"), ["rate 20", "connections 100"]);
    assert_eq!(limits("node-port"), ["connections 100"]);
    assert_eq!(
        of("node-port")["why"][1],
        "from each source 100 open connections, by the Service"
    );
}
