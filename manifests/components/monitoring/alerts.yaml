apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: kube-sluice
  labels:
    app.kubernetes.io/name: kube-sluice
spec:
  groups:
  - name: kube-sluice-nodes
    rules:
    - alert: KubeSluiceDown
      expr: max by (node) (up{job="kube-sluice"}) == 0
      for: 5m
      labels: {severity: critical}
      annotations:
        summary: kube-sluice on {{ $labels.node }} cannot be scraped.
    # This takes the place of KubeProxyDown.
    - alert: KubeSluiceAbsent
      expr: absent(up{job="kube-sluice"})
      for: 15m
      labels: {severity: critical}
      annotations:
        summary: Prometheus finds no kube-sluice to scrape.
    - alert: KubeSluiceNotReady
      expr: max by (node) (sluice_ready{job="kube-sluice"}) == 0
      for: 5m
      labels: {severity: critical}
      annotations:
        summary: kube-sluice on {{ $labels.node }} has not made its first sync.
    # An old sync alone means nothing, since there is none while nothing changes.
    - alert: KubeSluiceSyncStale
      expr: |
        max by (node) (
          kubeproxy_sync_proxy_rules_last_queued_timestamp_seconds{job="kube-sluice"}
            > kubeproxy_sync_proxy_rules_last_timestamp_seconds{job="kube-sluice"}
          and changes(kubeproxy_sync_proxy_rules_last_timestamp_seconds{job="kube-sluice"}[2m]) == 0
        )
      for: 2m
      labels: {severity: critical}
      annotations:
        summary: Changes are not reaching the kernel on {{ $labels.node }}.
    - alert: KubeSluiceApiSilent
      expr: max by (node) (sluice_api_last_contact_age_seconds{job="kube-sluice"}) > 180
      for: 2m
      labels: {severity: critical}
      annotations:
        summary: kube-sluice on {{ $labels.node }} does not hear from the API server.
    - alert: KubeSluiceRepeatedRepair
      expr: sum by (node, cause) (increase(sluice_repairs_total{job="kube-sluice"}[30m])) > 3
      for: 1m
      labels: {severity: warning}
      annotations:
        summary: The rules on {{ $labels.node }} keep needing repair ({{ $labels.cause }}).
    # Services stop short of this, so something else fills the table.
    - alert: KubeSluiceConntrackFull
      expr: |
        max by (node) (sluice_conntrack_entries{job="kube-sluice"} / (sluice_conntrack_limit{job="kube-sluice"} > 0)) > 0.97
      for: 2m
      labels: {severity: critical}
      annotations:
        summary: Conntrack on {{ $labels.node }} is nearly full.
    - alert: KubeSluiceBesideKubeProxy
      expr: max by (node) (sluice_kube_proxy_running{job="kube-sluice"}) == 1
      for: 30m
      labels: {severity: warning}
      annotations:
        summary: kube-proxy runs on {{ $labels.node }} too.
    - alert: KubeSluiceResourceLost
      expr: max by (node, resource) (sluice_api_resource_lost{job="kube-sluice"}) == 1
      for: 5m
      labels: {severity: critical}
      annotations:
        summary: kube-sluice on {{ $labels.node }} can no longer read {{ $labels.resource }}.
    - alert: KubeSluicePoliciesKeptUnread
      expr: max by (node) (sluice_policies_kept_unread{job="kube-sluice"}) == 1
      for: 5m
      labels: {severity: critical}
      annotations:
        summary: kube-sluice on {{ $labels.node }} cannot read lists and policies, and keeps old ones.
    - alert: KubeSluiceManifestUnreadable
      expr: max by (node) (sluice_unreadable_files{job="kube-sluice"}) > 0
      for: 5m
      labels: {severity: warning}
      annotations:
        summary: kube-sluice on {{ $labels.node }} cannot read some of its manifest files.
    # When most nodes have one digest, it is the median.
    - alert: KubeSluicePolicyDisagreement
      expr: |
        max by (node) (sluice_policy_digest{job="kube-sluice"})
          != scalar(quantile(0.5, max by (node) (sluice_policy_digest{job="kube-sluice"})))
      for: 10m
      labels: {severity: critical}
      annotations:
        summary: The lists and policies on {{ $labels.node }} differ from other nodes'.
    - alert: KubeSluiceHealthCheckPortsUnbound
      expr: max by (node) (sluice_unbound_health_check_ports{job="kube-sluice"}) > 0
      for: 15m
      labels: {severity: warning}
      annotations:
        summary: Some health-check ports on {{ $labels.node }} do not answer.
    - alert: KubeSluiceLogLinesDropped
      expr: sum by (node) (increase(sluice_log_lines_dropped_total{job="kube-sluice"}[15m])) > 0
      for: 1m
      labels: {severity: warning}
      annotations:
        summary: The log of kube-sluice on {{ $labels.node }} is not read in time, and loses lines.

  # Every node sees the same Services, so these fire once for the cluster.
  - name: kube-sluice-services
    rules:
    - alert: KubeSluiceObjectsSkipped
      expr: max(sluice_skipped_objects{job="kube-sluice"}) > 0
      for: 15m
      labels: {severity: warning}
      annotations:
        summary: Some objects are invalid, or refused by the kernel, and are not served.
    - alert: KubeSluiceSourceRangeInvalid
      expr: max by (namespace, service) (sluice_source_range_invalid_entries{job="kube-sluice"}) > 0
      for: 5m
      labels: {severity: warning}
      annotations:
        summary: "{{ $labels.namespace }}/{{ $labels.service }} has invalid source ranges."
    - alert: KubeSluiceServiceClosed
      expr: max by (namespace, service, ip_family) (sluice_source_range_closed{job="kube-sluice"}) == 1
      for: 2m
      labels: {severity: critical}
      annotations:
        summary: "{{ $labels.namespace }}/{{ $labels.service }} admits nobody over {{ $labels.ip_family }}."
    # `unless`, so that a Service with no history can surge too.
    - alert: KubeSluiceDenialSurge
      expr: |
        sum by (namespace, service) (rate(sluice_source_range_denied_packets_total{job="kube-sluice"}[5m])) > 10
        unless
        sum by (namespace, service) (rate(sluice_source_range_denied_packets_total{job="kube-sluice"}[5m]))
          <= 5 * sum by (namespace, service) (rate(sluice_source_range_denied_packets_total{job="kube-sluice"}[1h] offset 30m))
      for: 5m
      labels: {severity: warning}
      annotations:
        summary: "{{ $labels.namespace }}/{{ $labels.service }} is denying far more packets than usual."
    # A Service at the edge of the room turns clients away only now and then, which the count shows.
    - alert: KubeSluiceTurningClientsAway
      expr: |
        sum by (namespace, service) (rate(sluice_flood_turned_away_packets_total{job="kube-sluice"}[2m])) > 0
        or max by (namespace, service) (max_over_time(sluice_service_flooded{job="kube-sluice",defence!="syn_cookies"}[2m])) == 1
      labels: {severity: critical}
      annotations:
        summary: "{{ $labels.namespace }}/{{ $labels.service }} crowds conntrack, so its new clients are turned away."
    - alert: KubeSluiceBackendEjected
      expr: max by (namespace, service) (sluice_service_backends{job="kube-sluice",state="ejected"}) > 0
      for: 5m
      labels: {severity: warning}
      annotations:
        summary: "{{ $labels.namespace }}/{{ $labels.service }} has a backend that is ready, but takes no connections."
    - alert: KubeSluiceSynFlood
      expr: max by (namespace, service) (sluice_service_flooded{job="kube-sluice",defence="syn_cookies"}) == 1
      for: 5m
      labels: {severity: warning}
      annotations:
        summary: "{{ $labels.namespace }}/{{ $labels.service }} is under a SYN flood, and answers with cookies."
    - alert: KubeSluiceNotEnforced
      expr: max by (namespace, service, reason) (sluice_source_range_not_enforced{job="kube-sluice"}) == 1
      for: 5m
      labels: {severity: warning}
      annotations:
        summary: The restriction on {{ $labels.namespace }}/{{ $labels.service }} does not hold as written ({{ $labels.reason }}).
    # Only a list that has the annotation kube-sluice/max-age can be stale. `feed --apply` sets it.
    - alert: KubeSluiceFeedStale
      expr: |
        min by (list) (sluice_source_range_list_age_seconds{job="kube-sluice"})
          > max by (list) (sluice_source_range_list_max_age_seconds{job="kube-sluice"})
      for: 5m
      labels: {severity: warning}
      annotations:
        summary: The list {{ $labels.list }} has not been refreshed for longer than it may go.
    # It must outlast the window, so that one short gap in a rollout stays quiet.
    - alert: KubeSluiceNoBackend
      expr: sum by (namespace, service) (rate(sluice_service_connections_total{job="kube-sluice",outcome="no_backend"}[5m])) > 0
      for: 10m
      labels: {severity: warning}
      annotations:
        summary: "{{ $labels.namespace }}/{{ $labels.service }} turns clients away, for lack of a backend."
    - alert: KubeSluicePinsRefused
      expr: sum by (namespace, service) (increase(sluice_affinity_pins_refused_total{job="kube-sluice"}[10m])) > 0
      for: 1m
      labels: {severity: warning}
      annotations:
        summary: New clients of {{ $labels.namespace }}/{{ $labels.service }} get no session affinity.
