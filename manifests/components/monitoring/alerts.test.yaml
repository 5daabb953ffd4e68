# For `promtool test rules`. scripts/check-packaging runs it, on the rules in alerts.yaml. Each case
# has a neighbour that must stay quiet.
rule_files: [rules.yaml]
evaluation_interval: 1m
tests:
- name: a daemon that is down or never ready
  interval: 1m
  input_series:
  - {series: 'up{job="kube-sluice",node="down"}', values: 0x10}
  - {series: 'up{job="kube-sluice",node="restarted"}', values: 1x7 0 0 1}
  - {series: 'up{job="another",node="other"}', values: 0x10}
  - {series: 'sluice_ready{job="kube-sluice",node="stuck"}', values: 0x10}
  - {series: 'sluice_ready{job="kube-sluice",node="started"}', values: 0 0 1x8}
  alert_rule_test:
  - eval_time: 9m
    alertname: KubeSluiceDown
    exp_alerts:
    - exp_labels: {severity: critical, node: down}
      exp_annotations: {summary: kube-sluice on down cannot be scraped.}
  - eval_time: 9m
    alertname: KubeSluiceNotReady
    exp_alerts:
    - exp_labels: {severity: critical, node: stuck}
      exp_annotations: {summary: kube-sluice on stuck has not made its first sync.}

- name: a stuck sync, but not an idle or a busy one
  interval: 1m
  input_series:
  - {series: 'kubeproxy_sync_proxy_rules_last_queued_timestamp_seconds{job="kube-sluice",node="stuck"}', values: 11x10}
  - {series: 'kubeproxy_sync_proxy_rules_last_timestamp_seconds{job="kube-sluice",node="stuck"}', values: 10x10}
  - {series: 'kubeproxy_sync_proxy_rules_last_queued_timestamp_seconds{job="kube-sluice",node="idle"}', values: 9x10}
  - {series: 'kubeproxy_sync_proxy_rules_last_timestamp_seconds{job="kube-sluice",node="idle"}', values: 10x10}
  - {series: 'kubeproxy_sync_proxy_rules_last_queued_timestamp_seconds{job="kube-sluice",node="busy"}', values: 11+60x10}
  - {series: 'kubeproxy_sync_proxy_rules_last_timestamp_seconds{job="kube-sluice",node="busy"}', values: 10+60x10}
  alert_rule_test:
  - eval_time: 10m
    alertname: KubeSluiceSyncStale
    exp_alerts:
    - exp_labels: {severity: critical, node: stuck}
      exp_annotations: {summary: Changes are not reaching the kernel on stuck.}

- name: a silent API server
  interval: 1m
  input_series:
  - {series: 'sluice_api_last_contact_age_seconds{job="kube-sluice",node="cut"}', values: 0+60x10}
  - {series: 'sluice_api_last_contact_age_seconds{job="kube-sluice",node="quiet"}', values: 59x10}
  alert_rule_test:
  - eval_time: 10m
    alertname: KubeSluiceApiSilent
    exp_alerts:
    - exp_labels: {severity: critical, node: cut}
      exp_annotations: {summary: kube-sluice on cut does not hear from the API server.}

- name: repeated repair, but not one firewall reload
  interval: 1m
  input_series:
  - {series: 'sluice_repairs_total{job="kube-sluice",node="fought",cause="drift"}', values: 0+1x30}
  - {series: 'sluice_repairs_total{job="kube-sluice",node="reloaded",cause="drift"}', values: 0x20 1x10}
  alert_rule_test:
  - eval_time: 30m
    alertname: KubeSluiceRepeatedRepair
    exp_alerts:
    - exp_labels: {severity: warning, node: fought, cause: drift}
      exp_annotations: {summary: The rules on fought keep needing repair (drift).}

- name: a kube-proxy that stays, but not one that is being replaced
  interval: 1m
  input_series:
  - {series: 'sluice_kube_proxy_running{job="kube-sluice",node="both"}', values: 1x40}
  - {series: 'sluice_kube_proxy_running{job="kube-sluice",node="moved"}', values: 1x10 0x30}
  alert_rule_test:
  - eval_time: 40m
    alertname: KubeSluiceBesideKubeProxy
    exp_alerts:
    - exp_labels: {severity: warning, node: both}
      exp_annotations: {summary: kube-proxy runs on both too.}

- name: a bad Service fires once, however many nodes see it
  interval: 1m
  input_series:
  - {series: 'sluice_skipped_objects{job="kube-sluice",node="a"}', values: 1x20}
  - {series: 'sluice_skipped_objects{job="kube-sluice",node="b"}', values: 1x20}
  - {series: 'sluice_source_range_invalid_entries{job="kube-sluice",node="a",namespace="shop",service="bad"}', values: 2x20}
  - {series: 'sluice_source_range_invalid_entries{job="kube-sluice",node="b",namespace="shop",service="bad"}', values: 2x20}
  - {series: 'sluice_source_range_invalid_entries{job="kube-sluice",node="a",namespace="shop",service="good"}', values: 0x20}
  - {series: 'sluice_source_range_closed{job="kube-sluice",node="a",namespace="shop",service="bad",ip_family="IPv6"}', values: 1x20}
  - {series: 'sluice_source_range_closed{job="kube-sluice",node="b",namespace="shop",service="bad",ip_family="IPv6"}', values: 1x20}
  - {series: 'sluice_source_range_closed{job="kube-sluice",node="a",namespace="shop",service="bad",ip_family="IPv4"}', values: 0x20}
  alert_rule_test:
  - eval_time: 20m
    alertname: KubeSluiceObjectsSkipped
    exp_alerts:
    - exp_labels: {severity: warning}
      exp_annotations: {summary: "Some objects are invalid, or refused by the kernel, and are not served."}
  - eval_time: 20m
    alertname: KubeSluiceSourceRangeInvalid
    exp_alerts:
    - exp_labels: {severity: warning, namespace: shop, service: bad}
      exp_annotations: {summary: shop/bad has invalid source ranges.}
  - eval_time: 20m
    alertname: KubeSluiceServiceClosed
    exp_alerts:
    - exp_labels: {severity: critical, namespace: shop, service: bad, ip_family: IPv6}
      exp_annotations: {summary: shop/bad admits nobody over IPv6.}

- name: a surge of denials, but not a steady scan or a trickle
  interval: 1m
  input_series:
  - {series: 'sluice_source_range_denied_packets_total{job="kube-sluice",namespace="shop",service="surging"}', values: 0+60x105 12300+6000x15}
  - {series: 'sluice_source_range_denied_packets_total{job="kube-sluice",namespace="shop",service="new"}', values: _x105 0+6000x15}
  - {series: 'sluice_source_range_denied_packets_total{job="kube-sluice",namespace="shop",service="scanned"}', values: 0+6000x120}
  - {series: 'sluice_source_range_denied_packets_total{job="kube-sluice",namespace="shop",service="trickling"}', values: 0x105 0+60x15}
  alert_rule_test:
  - eval_time: 120m
    alertname: KubeSluiceDenialSurge
    exp_alerts:
    - exp_labels: {severity: warning, namespace: shop, service: surging}
      exp_annotations: {summary: shop/surging is denying far more packets than usual.}
    - exp_labels: {severity: warning, namespace: shop, service: new}
      exp_annotations: {summary: shop/new is denying far more packets than usual.}

- name: no daemon left to scrape
  interval: 1m
  input_series:
  - {series: 'up{job="kube-sluice",node="a"}', values: 1x20 stale}
  - {series: 'up{job="another",node="a"}', values: 1x40}
  alert_rule_test:
  - eval_time: 20m
    alertname: KubeSluiceAbsent
    exp_alerts: []
  - eval_time: 40m
    alertname: KubeSluiceAbsent
    exp_alerts:
    - exp_labels: {severity: critical, job: kube-sluice}
      exp_annotations: {summary: "Prometheus finds no kube-sluice to scrape."}

- name: a resource or the policies that cannot be read
  interval: 1m
  input_series:
  - {series: 'sluice_api_resource_lost{job="kube-sluice",node="a",resource="sourcerangelists"}', values: 1x10}
  - {series: 'sluice_api_resource_lost{job="kube-sluice",node="a",resource="services"}', values: 0x10}
  - {series: 'sluice_policies_kept_unread{job="kube-sluice",node="blind"}', values: 1x10}
  - {series: 'sluice_policies_kept_unread{job="kube-sluice",node="started"}', values: 1 1 0x8}
  alert_rule_test:
  - eval_time: 9m
    alertname: KubeSluiceResourceLost
    exp_alerts:
    - exp_labels: {severity: critical, node: a, resource: sourcerangelists}
      exp_annotations: {summary: "kube-sluice on a can no longer read sourcerangelists."}
  - eval_time: 9m
    alertname: KubeSluicePoliciesKeptUnread
    exp_alerts:
    - exp_labels: {severity: critical, node: blind}
      exp_annotations: {summary: "kube-sluice on blind cannot read lists and policies, and keeps old ones."}

- name: a broken manifest, but not one that is soon mended
  interval: 1m
  input_series:
  - {series: 'sluice_unreadable_files{job="kube-sluice",node="broken"}', values: 2x10}
  - {series: 'sluice_unreadable_files{job="kube-sluice",node="mended"}', values: 1 1 0x8}
  alert_rule_test:
  - eval_time: 9m
    alertname: KubeSluiceManifestUnreadable
    exp_alerts:
    - exp_labels: {severity: warning, node: broken}
      exp_annotations: {summary: kube-sluice on broken cannot read some of its manifest files.}

- name: a node that keeps an old digest, but not one that is a minute late
  interval: 1m
  input_series:
  - {series: 'sluice_policy_digest{job="kube-sluice",node="a"}', values: 7x4 4294967295x15}
  - {series: 'sluice_policy_digest{job="kube-sluice",node="b"}', values: 7x4 4294967295x15}
  - {series: 'sluice_policy_digest{job="kube-sluice",node="late"}', values: 7x5 4294967295x14}
  - {series: 'sluice_policy_digest{job="kube-sluice",node="stuck"}', values: 7x20}
  alert_rule_test:
  - eval_time: 20m
    alertname: KubeSluicePolicyDisagreement
    exp_alerts:
    - exp_labels: {severity: critical, node: stuck}
      exp_annotations: {summary: "The lists and policies on stuck differ from other nodes'."}

- name: two nodes that disagree
  interval: 1m
  input_series:
  - {series: 'sluice_policy_digest{job="kube-sluice",node="a"}', values: 7x20}
  - {series: 'sluice_policy_digest{job="kube-sluice",node="b"}', values: 8x20}
  alert_rule_test:
  - eval_time: 20m
    alertname: KubeSluicePolicyDisagreement
    exp_alerts:
    - exp_labels: {severity: critical, node: a}
      exp_annotations: {summary: "The lists and policies on a differ from other nodes'."}
    - exp_labels: {severity: critical, node: b}
      exp_annotations: {summary: "The lists and policies on b differ from other nodes'."}

- name: health-check ports that stay unbound, and a log that loses lines
  interval: 1m
  input_series:
  - {series: 'sluice_unbound_health_check_ports{job="kube-sluice",node="short"}', values: 3x20}
  - {series: 'sluice_unbound_health_check_ports{job="kube-sluice",node="taking-over"}', values: 3x5 0x14}
  - {series: 'sluice_log_lines_dropped_total{job="kube-sluice",node="unread"}', values: 0+50x20}
  - {series: 'sluice_log_lines_dropped_total{job="kube-sluice",node="mended"}', values: 50x20}
  alert_rule_test:
  - eval_time: 20m
    alertname: KubeSluiceHealthCheckPortsUnbound
    exp_alerts:
    - exp_labels: {severity: warning, node: short}
      exp_annotations: {summary: "Some health-check ports on short do not answer."}
  - eval_time: 20m
    alertname: KubeSluiceLogLinesDropped
    exp_alerts:
    - exp_labels: {severity: warning, node: unread}
      exp_annotations: {summary: "The log of kube-sluice on unread is not read in time, and loses lines."}

- name: a restriction that does not hold, once for the cluster
  interval: 1m
  input_series:
  - {series: 'sluice_source_range_not_enforced{job="kube-sluice",node="a",namespace="shop",service="web",reason="ip_mode_proxy"}', values: 1x10}
  - {series: 'sluice_source_range_not_enforced{job="kube-sluice",node="b",namespace="shop",service="web",reason="ip_mode_proxy"}', values: 1x10}
  - {series: 'sluice_source_range_not_enforced{job="kube-sluice",node="a",namespace="shop",service="mended",reason="ip_mode_proxy"}', values: 1 1 stale}
  alert_rule_test:
  - eval_time: 9m
    alertname: KubeSluiceNotEnforced
    exp_alerts:
    - exp_labels: {severity: warning, namespace: shop, service: web, reason: ip_mode_proxy}
      exp_annotations: {summary: "The restriction on shop/web does not hold as written (ip_mode_proxy)."}

- name: a Service that keeps turning clients away, but not one short gap
  interval: 1m
  input_series:
  - {series: 'sluice_service_connections_total{job="kube-sluice",node="a",namespace="shop",service="down",outcome="no_backend"}', values: 0+1x20}
  - {series: 'sluice_service_connections_total{job="kube-sluice",node="a",namespace="shop",service="rolled",outcome="no_backend"}', values: 0x11 500x8}
  - {series: 'sluice_service_connections_total{job="kube-sluice",node="a",namespace="shop",service="rolled",outcome="forwarded"}', values: 0+100x20}
  alert_rule_test:
  - eval_time: 15m
    alertname: KubeSluiceNoBackend
    exp_alerts:
    - exp_labels: {severity: warning, namespace: shop, service: down}
      exp_annotations: {summary: "shop/down turns clients away, for lack of a backend."}

- name: pins that are refused now, but not long ago
  interval: 1m
  input_series:
  - {series: 'sluice_affinity_pins_refused_total{job="kube-sluice",node="a",namespace="shop",service="full"}', values: 0x15 9x4}
  - {series: 'sluice_affinity_pins_refused_total{job="kube-sluice",node="a",namespace="shop",service="recovered"}', values: 0 9x19}
  alert_rule_test:
  - eval_time: 20m
    alertname: KubeSluicePinsRefused
    exp_alerts:
    - exp_labels: {severity: warning, namespace: shop, service: full}
      exp_annotations: {summary: "New clients of shop/full get no session affinity."}

- name: a feed past its age, but no fresh one, and no list that is kept by hand
  interval: 1m
  input_series:
  - {series: 'sluice_source_range_list_age_seconds{job="kube-sluice",node="a",list="stale"}', values: 3600+60x10}
  - {series: 'sluice_source_range_list_max_age_seconds{job="kube-sluice",node="a",list="stale"}', values: 3600x10}
  - {series: 'sluice_source_range_list_age_seconds{job="kube-sluice",node="a",list="fresh"}', values: 0+60x10}
  - {series: 'sluice_source_range_list_max_age_seconds{job="kube-sluice",node="a",list="fresh"}', values: 3600x10}
  - {series: 'sluice_source_range_list_age_seconds{job="kube-sluice",node="a",list="office"}', values: 9000000+60x10}
  alert_rule_test:
  - eval_time: 10m
    alertname: KubeSluiceFeedStale
    exp_alerts:
    - exp_labels: {severity: warning, list: stale}
      exp_annotations: {summary: "The list stale has not been refreshed for longer than it may go."}

- name: floods that last, but none that is over, and no table that is merely busy
  interval: 1m
  input_series:
  - {series: 'sluice_flood_turned_away_packets_total{job="kube-sluice",node="a",namespace="shop",service="crowding"}', values: 0+500x10}
  - {series: 'sluice_flood_turned_away_packets_total{job="kube-sluice",node="a",namespace="shop",service="eased"}', values: 0 500x9}
  - {series: 'sluice_service_flooded{job="kube-sluice",node="a",namespace="shop",service="web",defence="syn_cookies"}', values: 1x10}
  - {series: 'sluice_service_flooded{job="kube-sluice",node="a",namespace="shop",service="crowding",defence="syn_cookies"}', values: 0x10}
  - {series: 'sluice_conntrack_entries{job="kube-sluice",node="full"}', values: 990x10}
  - {series: 'sluice_conntrack_limit{job="kube-sluice",node="full"}', values: 1000x10}
  - {series: 'sluice_conntrack_entries{job="kube-sluice",node="busy"}', values: 900x10}
  - {series: 'sluice_conntrack_limit{job="kube-sluice",node="busy"}', values: 1000x10}
  - {series: 'sluice_conntrack_entries{job="kube-sluice",node="unlimited"}', values: 900x10}
  - {series: 'sluice_conntrack_limit{job="kube-sluice",node="unlimited"}', values: 0x10}
  - {series: 'sluice_service_backends{job="kube-sluice",namespace="shop",service="web",state="ejected"}', values: 1x10}
  - {series: 'sluice_service_backends{job="kube-sluice",namespace="shop",service="cart",state="ejected"}', values: 1x2 0x8}
  - {series: 'sluice_service_backends{job="kube-sluice",namespace="shop",service="cart",state="warming"}', values: 1x10}
  alert_rule_test:
  - eval_time: 9m
    alertname: KubeSluiceBackendEjected
    exp_alerts:
    - exp_labels: {severity: warning, namespace: shop, service: web}
      exp_annotations: {summary: "shop/web has a backend that is ready, but takes no connections."}
  - eval_time: 9m
    alertname: KubeSluiceTurningClientsAway
    exp_alerts:
    - exp_labels: {severity: critical, namespace: shop, service: crowding}
      exp_annotations: {summary: "shop/crowding crowds conntrack, so its new clients are turned away."}
  - eval_time: 9m
    alertname: KubeSluiceSynFlood
    exp_alerts:
    - exp_labels: {severity: warning, namespace: shop, service: web}
      exp_annotations: {summary: "shop/web is under a SYN flood, and answers with cookies."}
  - eval_time: 9m
    alertname: KubeSluiceConntrackFull
    exp_alerts:
    - exp_labels: {severity: critical, node: full}
      exp_annotations: {summary: Conntrack on full is nearly full.}
