//! Each piece of advice is followed on a real API server, with kubectl, as a user would.

use serde_json::{Value, json};

use super::{findings, findings_in};
use crate::rig::api_server::asset;
use crate::rig::objects::merge;
use crate::rig::*;

/// A Service with no fault.
const SOUND: &str = "
apiVersion: v1
kind: Service
metadata: {namespace: advice}
spec:
  type: LoadBalancer
  allocateLoadBalancerNodePorts: false
  ports: [{port: 80}]
  loadBalancerSourceRanges: [192.0.2.0/24]
";

/// Each case has three lines: a merge patch that gives `SOUND` a fault, some words of the advice,
/// and a merge patch that does what the advice says.
const CASES: &str = "
spec: {allocateLoadBalancerNodePorts: null}
annotate it with kube-sluice/source-ranges-scope: all
metadata: {annotations: {kube-sluice/source-ranges-scope: all}}

spec: {externalIPs: [203.0.113.1]}
remove it, or
spec: {externalIPs: null}

spec: {externalIPs: [203.0.113.2]}
annotate it with kube-sluice/source-ranges-scope: all
metadata: {annotations: {kube-sluice/source-ranges-scope: all}}

spec: {loadBalancerSourceRanges: null, externalIPs: [10.244.0.1]}
use an address outside the cluster's networks
spec: {externalIPs: [203.0.113.3]}

spec: {loadBalancerSourceRanges: [198.51.100.7]}
write 198.51.100.7/32
spec: {loadBalancerSourceRanges: [198.51.100.7/32]}

spec: {loadBalancerSourceRanges: [192.0.2.77/24]}
write 192.0.2.0/24
spec: {loadBalancerSourceRanges: [192.0.2.0/24]}

spec: {loadBalancerSourceRanges: [198.51.100.0/2]}
write 198.51.100.0/24
spec: {loadBalancerSourceRanges: [198.51.100.0/24]}

spec: {loadBalancerSourceRanges: ['192.0.2.0/24, 198.51.100.0/24']}
give each its own entry
spec: {loadBalancerSourceRanges: [192.0.2.0/24, 198.51.100.0/24]}

spec: {loadBalancerSourceRanges: [192.0.2.0/33]}
end it with a number from /0 to /32
spec: {loadBalancerSourceRanges: [192.0.2.0/32]}

spec: {loadBalancerSourceRanges: [192.0.2.0/24, 192.0.2.0/25]}
remove it
spec: {loadBalancerSourceRanges: [192.0.2.0/24]}

spec: {loadBalancerSourceRanges: [192.0.2.0/24, 0.0.0.0/0]}
remove it, or them
spec: {loadBalancerSourceRanges: [0.0.0.0/0]}

spec: {ipFamilyPolicy: RequireDualStack}
or ::/0 to admit everyone
spec: {loadBalancerSourceRanges: [192.0.2.0/24, '::/0']}

metadata: {annotations: {service.beta.kubernetes.io/load-balancer-source-ranges: 10.0.0.0/8}}
keep one list, in the field
metadata: {annotations: null}

{metadata: {annotations: {kube-sluice/deny-source-ranges: 192.0.2.0/24, kube-sluice/source-ranges-scope: load-balancer}}, spec: {type: NodePort, allocateLoadBalancerNodePorts: null, loadBalancerSourceRanges: null}}
annotate it with kube-sluice/source-ranges-scope: all
metadata: {annotations: {kube-sluice/source-ranges-scope: all}}

{metadata: {annotations: {kube-sluice/deny-source-ranges: 192.0.2.0/24, kube-sluice/source-ranges-scope: load-balancer}}, spec: {type: ClusterIP, allocateLoadBalancerNodePorts: null, loadBalancerSourceRanges: null}}
use LoadBalancer
spec: {type: LoadBalancer, allocateLoadBalancerNodePorts: false}

metadata: {annotations: {kube-sluice.io/deny-source-range: 192.0.2.0/25}}
write kube-sluice/deny-source-ranges
metadata: {annotations: {kube-sluice.io/deny-source-range: null, kube-sluice/deny-source-ranges: 192.0.2.0/25}}

metadata: {labels: {kube-sluice/source-ranges-scope: all}}
move it to metadata.annotations
metadata: {labels: null, annotations: {kube-sluice/source-ranges-scope: all}}

metadata: {annotations: {kube-sluice/source-ranges-action: log}}
audit
metadata: {annotations: {kube-sluice/source-ranges-action: audit}}

spec: {loadBalancerSourceRanges: null, loadbalancerSourceRanges: [192.0.2.0/24]}
write loadBalancerSourceRanges
spec: {loadbalancerSourceRanges: null, loadBalancerSourceRanges: [192.0.2.0/24]}

{spec: {loadBalancerSourceRanges: null}, loadBalancerSourceRanges: [192.0.2.0/24]}
move it to spec.loadBalancerSourceRanges
{loadBalancerSourceRanges: null, spec: {loadBalancerSourceRanges: [192.0.2.0/24]}}

spec: {type: ClusterIP, allocateLoadBalancerNodePorts: null}
remove it, or change the type
spec: {loadBalancerSourceRanges: null}

spec: {healthCheckNodePort: 31999}
set externalTrafficPolicy: Local
spec: {externalTrafficPolicy: Local}

spec: {ipFamilies: [IPv4, IPv6], loadBalancerSourceRanges: null}
set it to PreferDualStack
spec: {ipFamilyPolicy: PreferDualStack}

spec: {ports: [{port: 80}, {port: 443}]}
name each port
spec: {ports: [{name: http, port: 80}, {name: https, port: 443}]}

spec: {ports: []}
add one, such as `- port: 80`
spec: {ports: [{port: 80}]}

spec: {ports: [{port: 80, targetPort: '8080'}]}
use a number without quotes
spec: {ports: [{port: 80, targetPort: 8080}]}

spec: {ports: [{port: 80, protocol: tcp}]}
TCP
spec: {ports: [{port: 80, protocol: TCP}]}

spec: {trafficDistribution: Close}
use one of PreferClose, PreferSameZone, PreferSameNode
spec: {trafficDistribution: PreferSameNode}
";

fn yaml(text: &str) -> Value {
    serde_saphyr::from_str(text).unwrap()
}

fn service(name: &str, patch: &str) -> Value {
    let mut service = yaml(SOUND);
    service["metadata"]["name"] = json!(name);
    merge(&mut service, &yaml(patch));
    service
}

/// Runs a line of shell as the administrator, with the objects as its standard input.
pub fn shell(api: &ApiServer, line: &str, objects: &[Value]) -> String {
    let script = format!("kubectl() {{ command \"$KUBECTL\" --cache-dir= \"$@\"; }}; {line}");
    let variables = [
        ("KUBECONFIG", api.kubeconfig("admin")),
        ("KUBECTL", asset("kubectl")),
    ];
    let [config, kubectl] = variables.map(|(name, path)| format!("{name}={}", path.display()));
    let input: String = objects.iter().map(|it| format!("---\n{it}\n")).collect();
    (api.netns).exec("env", &[&config, &kubectl, "sh", "-c", &script], &input)
}

/// The findings in one namespace, apart from the migration report.
fn in_cluster(api: &ApiServer, namespace: &str) -> Vec<Value> {
    let mut command = api.netns.command(KUBE_SLUICE);
    command.env("KUBECONFIG", api.kubeconfig("admin"));
    command.args(["check", "--cluster", "-o", "json", "-n", namespace]);
    findings_in(
        &command
            .arg("--ignore=DiffersFromKubeProxy")
            .output()
            .unwrap(),
    )
}

pub fn is_followed_on(api: &ApiServer) {
    shell(api, "kubectl create namespace advice", &[]);
    each_edit_leaves_an_object_that_is_accepted_and_has_no_finding(api);
    closing_node_ports_takes_the_command_that_the_advice_gives(api);
}

fn each_edit_leaves_an_object_that_is_accepted_and_has_no_finding(api: &ApiServer) {
    let (mut faulty, mut mended) = (Vec::new(), Vec::new());
    for (number, case) in CASES.trim().split("\n\n").enumerate() {
        let [fault, advice, edit] = case.lines().collect::<Vec<_>>().try_into().unwrap();
        let mut service = service(&format!("case-{number}"), fault);
        let found = findings(&["--cluster-cidr=10.244.0.0/16"], &service.to_string());
        let gives_advice = |it: &Value| it["fix"].as_str().is_some_and(|it| it.contains(advice));
        assert!(found.iter().any(gives_advice), "{case}\n{found:#?}");
        faulty.push(service.clone());
        merge(&mut service, &yaml(edit));
        mended.push(service);
    }
    // Those that the server accepts are then mended by an update, which has rules of its own.
    shell(api, "kubectl apply -f - || true", &faulty);
    assert!(in_cluster(api, "advice").len() >= 12);
    shell(api, "kubectl apply -f -", &mended);
    assert_eq!(in_cluster(api, "advice"), [Value::Null; 0]);
}

fn closing_node_ports_takes_the_command_that_the_advice_gives(api: &ApiServer) {
    let ports = "[{name: a, port: 80}, {name: b, port: 443, nodePort: 31443}]";
    let open = format!("spec: {{allocateLoadBalancerNodePorts: null, ports: {ports}}}");
    let node_ports = |name| {
        let service = api.get(&format!("/api/v1/namespaces/advice/services/{name}"));
        let ports = service["spec"]["ports"].as_array().unwrap().iter();
        ports.filter(|port| port["nodePort"].is_u64()).count()
    };
    for name in ["from-file", "from-cluster"] {
        let manifest = [service(name, &open)];
        shell(api, "kubectl apply -f -", &manifest);
        assert_eq!(node_ports(name), 2);

        let edited = [service(
            name,
            "spec: {ports: [{name: a, port: 80}, {name: b, port: 443}]}",
        )];
        shell(api, "kubectl apply -f -", &edited);
        assert!(node_ports(name) > 0, "editing the manifest is not enough");

        let found = match name {
            "from-file" => findings(&[], &manifest[0].to_string()),
            _ => in_cluster(api, "advice"),
        };
        let fix = found[0]["fix"].as_str().unwrap();
        shell(api, &fix[fix.find("kubectl ").unwrap()..], &[]);
        assert_eq!(node_ports(name), 0);

        shell(api, "kubectl apply -f -", &edited);
        assert_eq!(node_ports(name), 0);
        assert_eq!(in_cluster(api, "advice"), [Value::Null; 0]);
    }
}
