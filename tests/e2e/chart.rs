//! The Helm chart, against a real API server.

use crate::rig::api_server::asset;
use crate::rig::*;

const CRD: &str =
    "/apis/apiextensions.k8s.io/v1/customresourcedefinitions/sourcerangelists.kube-sluice.dev";

#[test]
fn the_chart_and_the_crds_can_be_applied_in_either_order() {
    let lab = Lab::new();
    let api = ApiServer::start_with(&lab, &["--allow-privileged"]);
    let home = tempfile::tempdir().unwrap();
    let run = |line: &str| {
        let words = Vec::from_iter(line.split_whitespace());
        let mut command = api.netns.command(asset(words[0]));
        command
            .args(&words[1..])
            .current_dir(env!("CARGO_MANIFEST_DIR"));
        command.env("KUBECONFIG", api.kubeconfig("admin"));
        command.env("HOME", home.path()).env("NO_PROXY", "*");
        let output = command.output().unwrap();
        assert!(output.status.success(), "{line}: {output:?}");
        String::from_utf8(output.stdout).unwrap()
    };
    // The API server has its own say on the capability, too.
    let chart = |verb: &str| {
        run(&format!(
            "helm {verb} kube-sluice charts/kube-sluice -n kube-system \
             --set apiServer=https://192.0.2.1:6443,bpfConntrack=true"
        ))
    };
    let is_helms =
        || api.get(CRD)["metadata"]["annotations"]["meta.helm.sh/release-name"].is_string();
    let hint = "kubectl apply -k manifests/crds";

    run(hint);
    assert!(chart("install").contains(hint));
    chart("upgrade");
    assert!(!is_helms());
    run("helm uninstall kube-sluice -n kube-system");
    run("kubectl delete -k manifests/crds");

    assert!(!chart("install").contains(hint));
    run(hint);
    assert!(!chart("upgrade").contains(hint));
    assert!(is_helms());
}
