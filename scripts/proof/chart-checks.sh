#!/usr/bin/env bash
# Holds the Helm chart to the kustomizations, and to its own values. Sourced by scripts/check-packaging.

: "${work:?}" "${version:?}" "${pod_networks:?}"
example_server=https://192.0.2.1:6443

# render HELM_ARGUMENT...: the packaged chart, as a release ships it.
render() {
    helm template kube-sluice "$work/kube-sluice-$version.tgz" -n kube-system \
        --set "apiServer=$example_server" "$@"
}

# Reads YAML, and prints one JSON array.
as_json() { kubectl label --local -f - -o json unused- | jq -s 'map(.items[]? // .)'; }

# Reads either installer's objects, and prints them without what only says how they were made:
# Helm's labels and notice, and the ConfigMap from which the kustomization fills in the flags.
# kustomize also doubles line breaks in folded text, and gives kinds that it does not know a namespace.
comparable() {
    as_json | jq -S '
        def is_settings: .kind == "ConfigMap" and .data.API_SERVER != null;
        (map(select(is_settings).data) | add) as $settings
        | def filled: gsub("\\$\\((?<name>\\w+)\\)"; $settings[.name] // "$(\(.name))");
          def container: del(.envFrom, .imagePullPolicy) | .args |= ((. // []) | map(filled) | sort);
        map(select(is_settings or (.metadata.name | endswith("read-me")) | not)
            | .metadata.labels |= (. // {} | with_entries(select(.key | startswith("app.kubernetes.io/") | not)))
            | .metadata.annotations |= (. // {} | del(.["helm.sh/resource-policy"]))
            | (.spec.template.spec | objects | (.containers, .initContainers) | arrays) |= map(container)
            | del(select(.kind | startswith("ValidatingAdmissionPolicy")).metadata.namespace)
        ) | (.. | strings) |= gsub("\n+"; "\n") | sort_by(.kind, .metadata.name)'
}

# same_objects 'COMPONENT...' HELM_ARGUMENT...
same_objects() {
    local components
    read -ra components <<<"$1"
    configure_manifests manifests "$work/manifests" "$example_server" "${components[@]}"
    { kubectl kustomize "$work/manifests" && echo --- && kubectl kustomize manifests/crds; } |
        comparable >"$work/kustomize.json"
    # The kustomization leaves the mode at its default, where the chart names it.
    render --set-literal "clusterCIDR=$pod_networks" --no-hooks "${@:2}" | grep -v -- --proxy-mode=nftables |
        comparable >"$work/chart.json"
    grep -q '"kind": "DaemonSet"' "$work/chart.json" || die "there is nothing to compare"
    diff -u "$work/kustomize.json" "$work/chart.json" ||
        die "the chart differs from the kustomization with the components: ${1:-none}"
}

check_drift() {
    local base=(--set "kubeProxy.mode=nftables,conntrack=false")
    same_objects "from-kube-proxy conntrack" --set sourceRangeMode=audit
    same_objects "" "${base[@]}"
    same_objects "admission-policy bpf-conntrack canary monitoring" "${base[@]}" \
        --set admissionPolicy.enabled=true,bpfConntrack=true,rollout.canary=true,monitoring.enabled=true
    same_objects cleanup "${base[@]}" --set cleanup=true
    ! (same_objects "" "${base[@]}" --set bpf=false) &>/dev/null || die "the comparison misses a difference"
    proved "the chart makes the same objects as the kustomization, with each component"
}

# pod_has JQ_CONDITION HELM_ARGUMENT...
pod_has() {
    render "${@:2}" | as_json | jq -e ".[] | select(.kind == \"DaemonSet\" and .metadata.name == \"kube-sluice\").spec.template | $1" >/dev/null ||
        die "with ${*:2}, the pod fails: $1"
}

# refused PATTERN HELM_ARGUMENT...
refused() {
    ! render "${@:2}" &>"$work/refusal" || die "the chart accepts ${*:2}"
    prints "$1" cat "$work/refusal" || die "the chart refuses ${*:2} without saying why"
}

check_values() {
    local config='.metadata.annotations["kube-sluice.dev/config"]' daemon='.spec.containers[0]'
    pod_has "$daemon.securityContext.capabilities.add == [\"NET_ADMIN\"]" --set bpf=false
    pod_has "$daemon.args[-1] == \"--fast-path\"" --set fastPath=true
    pod_has "[.spec.volumes, $daemon.volumeMounts] == [null, null]" --set xtablesLock=false
    pod_has '.spec.securityContext.seLinuxOptions.type == "super_t"' --set seLinuxType=super_t
    pod_has '.spec | .tolerations == [{key: "edge"}] and .imagePullSecrets == [{name: "login"}]' \
        --set 'tolerations[0].key=edge,image.pullSecrets={login}'
    pod_has "$daemon | .resources.limits.memory == \"1Gi\" and .args[-1] == \"-v=3\"" \
        --set 'resources.limits.memory=1Gi,extraArgs={-v=3}'
    pod_has "$config | test(\"mode: ipvs\") and test(\"min: 2097152\")" \
        --set kubeProxy.config.mode=ipvs,kubeProxy.config.conntrack.min=2097152

    pod_has '[.spec.affinity.nodeAffinity[].nodeSelectorTerms[].matchExpressions | map(.key)]
        == [["pool", "kube-sluice/disabled"], ["kube-sluice/disabled"]]' --set-json \
        'affinity.nodeAffinity.requiredDuringSchedulingIgnoredDuringExecution.nodeSelectorTerms=[
            {"matchExpressions": [{"key": "pool"}]}, {"matchFields": [{"key": "metadata.name"}]}]'

    local cleanup='.spec.initContainers[0].args'
    pod_has "$cleanup == [\"--cleanup\"]" --set cleanup=true,cleanupWait=none
    pod_has "${cleanup}[1:] == [\"--wait-for-kube-proxy=5m\", \"--metrics-bind-address=0.0.0.0:9249\"]" \
        --set cleanup=true,cleanupWait=null,kubeProxy.config.metricsBindAddress=0.0.0.0:9249

    # As an editor on Windows saves it.
    printf '\xef\xbb\xbfmode: ipvs\r\nconntrack: {min: 2097152}\r\nclientConnection: {kubeconfig: /x}\r\n' >"$work/config"
    pod_has "$config | test(\"mode: ipvs\") and test(\"min: 2097152\") and (test(\"kubeconfig\") | not)" \
        --set-file "kubeProxy.config=$work/config"

    refused "own URL" --set apiServer=
    refused apiServer --set apiServer=192.0.2.1
    refused sourceRangeMode --set sourceRangeMode=enforce
    refused sourceRangesMode --set sourceRangesMode=strict
    refused cleanupWait --set cleanupWait=soon
    refused clusterCIDR --set clusterCIDR=10.244.0.0
    refused "is a ConfigMap" --set kubeProxy.config.kind=ConfigMap
    refused "is empty" --set-file kubeProxy.config=/dev/null
    refused "not YAML" --set-literal 'kubeProxy.config=mode: ['
    proved "the chart follows its values, and refuses wrong ones by name"
}

# preflight_pods HELM_ARGUMENT...: prints them as a JSON array.
preflight_pods() { render "$@" | as_json | jq -c 'map(select(.kind == "Pod"))'; }

check_preflight() {
    local value
    preflight_pods --set 'image.pullSecrets={login},rollout.canary=true,nodeSelector.pool=edge' | jq -e "
        .[0].spec | .hostNetwork and .imagePullSecrets == [{name: \"login\"}]
        and .nodeSelector == {pool: \"edge\", \"kubernetes.io/os\": \"linux\"}
        and .containers[0].args == [\"--preflight\", \"--master=$example_server\"]" >/dev/null ||
        die "the preflight pod does not follow the values"
    for value in sourceRangeMode=audit sourceRangeMode=kube-proxy acceptVerdictChanges=true cleanup=true \
        'extraArgs={--source-range-mode=audit}' 'extraArgs={--source-range-mode,audit}'; do
        [[ $(preflight_pods --set "$value") == '[]' ]] || die "with $value, the chart has a preflight pod"
    done
    proved "the chart has a preflight pod only where it brings in the strict mode"
}

check_chart() {
    scripts/package-chart localhost/kube-sluice "$version" "$work"
    helm lint --strict --quiet "$work/kube-sluice-$version.tgz" --set "apiServer=$example_server"
    check_drift
    check_values
    check_preflight
    scripts/package-chart registry.example.com/edge/sluice "$version" "$work"
    pod_has ".spec.containers[0].image == \"registry.example.com/edge/sluice:$version\""
}
