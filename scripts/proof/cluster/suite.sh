#!/usr/bin/env bash
# The stage `suite`: Kubernetes' own end-to-end tests of Services. Sourced, not run.

: "${state:?}" "${api_server:?}" "${cluster_dns:?}"

# Also the names that later releases give to the same groups.
suite_focus='\[sig-network\] (Services|Networking|Conntrack|KubeProxy|Service endpoints|\[Feature:IPv6DualStack)'
# These need SSH, the Internet, SCTP sockets, or a control plane that runs in pods.
suite_skip='Disruptive|Feature:Networking-|Feature:SCTP|Feature:PerformanceDNS|iperf|IPerf'
# These need a cloud's controller, or a load balancer that spreads one client over both nodes.
suite_skip+='|cleanup finalizer|switch session affinity for LoadBalancer service with ESIPP on'
# These write Services as dual stack's alpha did, which the API server now refuses.
suite_skip+='|create service with ipv.,v. cluster ip'

# excuse TEST: prints why the test may fail, if it may.
excuse() {
    case $1 in
    *'should implement service.kubernetes.io/headless'*)
        echo "Kubernetes PR 134623 found this test wrong, and kube-proxy now reads that label on slices only"
        ;;
    esac
}

start_dns() {
    system apply -f - >/dev/null <<YAML
apiVersion: v1
kind: ConfigMap
metadata: {name: coredns}
data:
  Corefile: |
    .:53 {
      ready
      kubernetes cluster.local {
        ttl 5
      }
    }
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: coredns}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: coredns}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: view}
subjects: [{kind: ServiceAccount, name: coredns, namespace: kube-system}]
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: coredns}
spec:
  selector: {matchLabels: {app: coredns}}
  template:
    metadata: {labels: {app: coredns}}
    spec:
      serviceAccountName: coredns
      dnsPolicy: Default
      containers:
      - name: coredns
        image: localhost/coredns:proof
        command: [/coredns, -conf, /etc/coredns/Corefile]
        readinessProbe: {httpGet: {path: /ready, port: 8181}, timeoutSeconds: 10}
        volumeMounts: [{name: config, mountPath: /etc/coredns}]
      volumes: [{name: config, configMap: {name: coredns}}]
---
apiVersion: v1
kind: Service
metadata: {name: kube-dns}
spec:
  clusterIP: $cluster_dns
  selector: {app: coredns}
  ports: [{name: udp, port: 53, protocol: UDP}, {name: tcp, port: 53}]
YAML
    rolled_out coredns
}

# One group of tests first makes sure that a well-known site answers. This cluster is sealed, so
# that name leads to a server on loopback.
stand_in_for_the_internet() {
    mkdir -p "$state/site"
    echo ok >"$state/site/index.html"
    echo '127.0.0.1 google.com' >>"$state/hosts"
    background site busybox httpd -f -p 127.0.0.1:80 -h "$state/site"
}

# outcomes JUNIT_FILE...: a line of "passed" or "failed" and the name, for each test that ran.
outcomes() {
    awk -v RS='<testcase name="' 'FNR > 1 && /sig-network/ && !/<skipped/ {
        print (/<failure/ ? "failed" : "passed"), substr($0, 1, index($0, "\"") - 1)
    }' "$@" | sort
}

# judge_outcomes FILE: fails unless some test ran, and each that failed has an excuse.
judge_outcomes() {
    local name reason unexcused=0
    while read -r _ name; do
        reason=$(excuse "$name")
        echo "failed: $name${reason:+ (expected: $reason)}"
        [[ $reason ]] || unexcused=$((unexcused + 1))
    done < <(grep ^failed "$1")
    echo "$(grep -c ^passed "$1") passed, $(grep -c ^failed "$1") failed"
    [[ -s $1 ]] && ((unexcused == 0))
}

expect_fast_packets() {
    local node packets
    packets=$(for node in "${nodes[@]:?}"; do on "$node" curl -s 127.0.0.1:10249/metrics; done |
        awk '$1 == "sluice_fast_path_packets_total" { sum += $2 } END { print sum + 0 }')
    ((packets > 0)) || die "no packet took the fast path"
    echo "$packets packets took the fast path"
}

stage_suite() {
    local folder=${report:?}/${proxy:?}-${mode:?} components=(conntrack)
    [[ $mode == nftables ]] || components+=(from-kube-proxy)
    if [[ $proxy == kube-proxy ]]; then
        start_kube_proxy "$mode"
    else
        apply "$api_server" "${components[@]}"
        [[ -z ${fast_path:-} ]] || system patch daemonset kube-sluice --type=json >/dev/null \
            --patch='[{"op": "add", "path": "/spec/template/spec/containers/0/args/-", "value": "--fast-path"}]'
        rolled_out kube-sluice
    fi
    start_dns
    stand_in_for_the_internet
    rm -rf "$folder"
    mkdir -p "$folder"
    echo "Running the suite against $proxy in $mode mode; see $folder/suite.log"
    timeout 2h "${suite_folder:?}/ginkgo" --nodes="${SLUICE_SUITE_JOBS:-6}" --noColor \
        --focus="${focus:-$suite_focus}" --skip="$suite_skip" "$suite_folder/e2e.test" -- \
        --provider=skeleton --num-nodes=2 --kubeconfig="$KUBECONFIG" --report-dir="$folder" \
        --disable-log-dump --dump-logs-on-failure=false >"$folder/suite.log" 2>&1 || true
    outcomes "$folder"/junit_*.xml >"$folder/outcomes"
    judge_outcomes "$folder/outcomes" || die "the suite did not pass"
    [[ -z ${fast_path:-} ]] || expect_fast_packets
    system delete daemonset coredns >/dev/null
    if [[ $proxy == kube-proxy ]]; then remove_kube_proxy; else clean_up_and_uninstall "${components[@]}"; fi
}
