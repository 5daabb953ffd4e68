# The defaults are safe beside a running kube-proxy. docs/install.md says more.

# Required: the API server's own URL, as the nodes reach it, such as https://192.0.2.1:6443.
apiServer: ""

image:
  repository: localhost/kube-sluice
  # The chart's version, if empty.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# audit gives kube-proxy's verdicts, and counts what strict would drop. Also: kube-proxy.
sourceRangeMode: strict
# Unless this is true, an install or an upgrade that brings in strict stops if a verdict would change.
acceptVerdictChanges: false
# The pods' network, one range for each family. It overrides kube-proxy's configuration.
clusterCIDR: ""
# The nodes' networks, which policies never refuse. Without it, each daemon watches every Node.
nodeCIDRs: ""

kubeProxy:
  # A KubeProxyConfiguration, as values or as text: --set-file kubeProxy.config=FILE
  config:
  # If there is none, copy the running kube-proxy's at install, and keep that copy on upgrades.
  copyConfig: true
  # iptables, ipvs or nftables. If empty, the configuration's mode, or else iptables.
  mode: ""

rollout:
  # Run only on nodes labelled kube-sluice/canary=true.
  canary: false
  maxUnavailable: 1

# Installs SourceRangeList and SourceRangePolicy. Uninstalling keeps them, and those that
# something else has installed are left alone.
crds: true
# Grants CAP_BPF, for the early drop in BPF. Without it, nftables does that job.
bpf: true
# Lets BPF drop denied UDP too where conntrack is a module. The daemon then starts with
# CAP_SYS_ADMIN, and gives it up before it reads any input.
bpfConntrack: false
# Forwards open connections in BPF, past the forward chain. Read docs/fast-path.md first.
fastPath: false
# On a node with SELinux, an ordinary container may not use BPF.
seLinuxType: spc_t
# Sets the conntrack sysctls as kube-proxy does, from a privileged init container.
conntrack: true
# Mounts the node's /run/xtables.lock, to take turns with other writers of iptables-legacy.
xtablesLock: true

# Refuses invalid ranges and annotations. Needs Kubernetes 1.31.
admissionPolicy:
  enabled: false
  actions: [Deny]

# A PodMonitor, alerts and a dashboard. Needs the Prometheus Operator.
monitoring:
  enabled: false
  # Not authenticated, and open on every address. A running kube-proxy holds 10249.
  port: 10249
  # The labels that your Prometheus selects.
  labels: {}

extraArgs: []
nodeSelector: {}
affinity: {}
tolerations:
- operator: Exists
resources:
  requests: {cpu: 20m, memory: 64Mi}

# Removes kube-sluice's rules from each node, in place of running it. Start another proxy first.
cleanup: false
# How long a node's cleanup waits for kube-proxy's rules to serve, before it fails and is tried
# again. With another proxy, or none, write none.
cleanupWait: 5m
cleanupIdleImage: registry.k8s.io/pause:3.10
