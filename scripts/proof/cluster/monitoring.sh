#!/usr/bin/env bash
# A real Prometheus, on another host, finds the pods as the PodMonitor says and runs every query
# that is shipped. Sourced, not run.

monitoring=manifests/components/monitoring
# These exist only after a fault that this stage does not make, with --service-metrics, or with a feed.
occasional_series='sluice_(affinity_pins_refused|api_resource_lost|flood_|service_connections|service_flooded|source_limit|source_range_list|syn_cookies)'

# These let the operator's objects be applied and read back, without the operator.
define_operator_kinds() {
    local kind
    for kind in PodMonitor PrometheusRule; do
        kubectl create -f - >/dev/null <<YAML
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: ${kind,,}s.monitoring.coreos.com}
spec:
  group: monitoring.coreos.com
  scope: Namespaced
  names: {kind: $kind, plural: ${kind,,}s}
  versions:
  - name: v1
    served: true
    storage: true
    schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}
YAML
    done
    kubectl wait --for=condition=Established crd --all >/dev/null
}

# What the operator makes of the PodMonitor's fields.
prometheus_config() {
    kubectl -n kube-system get podmonitor kube-sluice -o json | jq --arg kubeconfig "$KUBECONFIG" '
        def pod_label: "__meta_kubernetes_pod_label_" + gsub("[^a-z]"; "_");
        def keep($name; $value): {action: "keep", source_labels: [$name], regex: $value};
        .spec.podMetricsEndpoints[0] as $endpoint | {
            global: {scrape_interval: "2s", evaluation_interval: "2s"},
            rule_files: ["rules.yaml"],
            scrape_configs: [{
                job_name: "pod-monitor",
                honor_labels: $endpoint.honorLabels,
                kubernetes_sd_configs: [
                    {role: "pod", kubeconfig_file: $kubeconfig, namespaces: {names: [.metadata.namespace]}}
                ],
                relabel_configs: [
                    (.spec.selector.matchLabels | to_entries[] | keep(.key | pod_label; .value)),
                    keep("__meta_kubernetes_pod_container_port_name"; $endpoint.port),
                    {source_labels: ["__meta_kubernetes_namespace"], target_label: "namespace"},
                    {source_labels: [.spec.jobLabel | pod_label], target_label: "job"},
                    ($endpoint.relabelings[] | {action, source_labels: .sourceLabels, target_label: .targetLabel})
                ]
            }]
        }'
}

query() { curl -fsS --noproxy '*' http://10.0.0.2:9090/api/v1/query --data-urlencode "query=$1"; }

has_series() { query "$1" | jq -e '.data.result | length > 0'; }

# shellcheck disable=SC2016
dashboard_queries() {
    jq -r '.panels[].targets[].expr, (.templating.list[].query | capture("label_values\\((?<q>.*), node").q)' \
        "$monitoring/dashboard.json" | sed 's/$__rate_interval/5m/g; s/$node/node-1/g'
}

prove_monitoring() {
    local prometheus expression alert
    prometheus_config >"${state:?}/prometheus.yaml"
    alert_rules >"$state/rules.yaml"
    background prometheus ip netns exec friend prometheus --config.file="$state/prometheus.yaml" \
        --storage.tsdb.path="$state/tsdb"
    prometheus=$!
    eventually "a scrape" has_series 'up{job="kube-sluice",node="node-1"} == 1'

    is_dropped stranger "${load_balancer:?}" || die "the stranger was not dropped"
    eventually "the denials" has_series \
        'sluice_source_range_denied_packets_total{namespace="default",service="web"} > 0'
    while read -r expression; do
        [[ ! $expression =~ $occasional_series ]] || continue
        eventually "series for $expression" has_series "$expression"
    done < <(dashboard_queries && alert_rules | grep -oE '[a-z_]+\{job[^}]*\}' | sort -u)
    proved "the dashboard's queries and the alerts' series have data, apart from the occasional ones"

    for alert in SourceRangeInvalid ServiceClosed NotEnforced; do
        eventually "$alert" has_series "ALERTS{alertname=\"KubeSluice$alert\",service=\"faulty\"}"
    done
    ! has_series 'ALERTS{service!="faulty"}' >/dev/null || die "a false alert: $(query ALERTS)"
    proved "the faulty Service raises its three alerts, and nothing else raises any"
    kill "$prometheus"
}
