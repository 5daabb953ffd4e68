{{/* It takes the list of capabilities to add. */}}
{{- define "kube-sluice.securityContext" -}}
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities:
  drop: [ALL]
  {{- with . }}
  add: {{ toJson . }}
  {{- end }}
{{- end }}

{{- define "kube-sluice.volumes" }}
{{- /* An edit to a ConfigMap would restart every node's daemon at once. An annotation rolls out. */}}
{{- if include "kube-sluice.config" . }}
- name: config
  downwardAPI:
    items:
    - path: config.yaml
      fieldRef:
        fieldPath: metadata.annotations['kube-sluice.dev/config']
{{- end }}
{{- include "kube-sluice.lockVolume" . }}
{{- end }}

{{- define "kube-sluice.lockVolume" }}
{{- if .Values.xtablesLock }}
- name: xtables-lock
  hostPath: {path: /run/xtables.lock, type: FileOrCreate}
{{- end }}
{{- end }}

{{- define "kube-sluice.mounts" }}
{{- $paths := dict "config" "/etc/kube-sluice" "xtables-lock" "/run/xtables.lock" }}
{{- with include "kube-sluice.volumes" . | fromYamlArray }}
  volumeMounts:
  {{- range . }}
  - {name: {{ .name }}, mountPath: {{ get $paths .name }}}
  {{- end }}
{{- end }}
{{- end }}

{{- define "kube-sluice.daemonContainers" }}
{{- $config := include "kube-sluice.config" . }}
{{- $capabilities := list "NET_ADMIN" }}
{{- if .Values.bpf }}
{{- $capabilities = append $capabilities "BPF" }}
{{- if .Values.bpfConntrack }}
{{- $capabilities = append $capabilities "SYS_ADMIN" }}
{{- end }}
{{- end }}
{{- if .Values.conntrack }}
initContainers:
- name: conntrack
  image: {{ include "kube-sluice.image" . | quote }}
  imagePullPolicy: {{ .Values.image.pullPolicy }}
  args:
  - --init-only
  {{- if $config }}
  - --config=/etc/kube-sluice/config.yaml
  {{- end }}
  {{- range .Values.extraArgs }}
  - {{ quote . }}
  {{- end }}
  securityContext:
    privileged: true
    readOnlyRootFilesystem: true
  {{- include "kube-sluice.mounts" . }}
{{- end }}
containers:
- name: kube-sluice
  image: {{ include "kube-sluice.image" . | quote }}
  imagePullPolicy: {{ .Values.image.pullPolicy }}
  args:
  - {{ include "kube-sluice.masterFlag" . | quote }}
  - --source-range-mode={{ .Values.sourceRangeMode }}
  - --hostname-override=$(NODE_NAME)
  {{- if $config }}
  - --config=/etc/kube-sluice/config.yaml
  {{- else }}
  - --proxy-mode={{ .Values.kubeProxy.mode | default "iptables" }}
  - {{ printf "--cluster-cidr=%s" .Values.clusterCIDR | quote }}
  - --conntrack-max-per-core=0
  - --conntrack-tcp-timeout-established=0
  - --conntrack-tcp-timeout-close-wait=0
  - --oom-score-adj=-997
  {{- if .Values.monitoring.enabled }}
  - --metrics-bind-address=0.0.0.0:{{ .Values.monitoring.port }}
  {{- end }}
  {{- end }}
  {{- with .Values.nodeCIDRs }}
  - {{ printf "--node-cidrs=%s" . | quote }}
  {{- end }}
  {{- if not .Values.bpf }}
  - --early-drop=nftables
  {{- end }}
  {{- if .Values.fastPath }}
  - --fast-path
  {{- end }}
  {{- range .Values.extraArgs }}
  - {{ quote . }}
  {{- end }}
  env:
  - name: NODE_NAME
    valueFrom:
      fieldRef:
        fieldPath: spec.nodeName
  {{- if .Values.monitoring.enabled }}
  ports:
  - {name: metrics, containerPort: {{ .Values.monitoring.port }}}
  {{- end }}
  readinessProbe:
    httpGet: {host: 127.0.0.1, port: 10266, path: /readyz}
    periodSeconds: 5
    timeoutSeconds: 5
  livenessProbe:
    httpGet: {host: 127.0.0.1, port: 10266, path: /livez}
    periodSeconds: 10
    timeoutSeconds: 5
    failureThreshold: 6
  resources: {{- toYaml .Values.resources | nindent 4 }}
  terminationMessagePolicy: FallbackToLogsOnError
  securityContext:
    {{- include "kube-sluice.securityContext" $capabilities | nindent 4 }}
    seccompProfile:
      type: RuntimeDefault
  {{- include "kube-sluice.mounts" . }}
{{- end }}

{{- define "kube-sluice.cleanupContainers" }}
automountServiceAccountToken: false
initContainers:
- name: cleanup
  image: {{ include "kube-sluice.image" . | quote }}
  imagePullPolicy: {{ .Values.image.pullPolicy }}
  args:
  - --cleanup
  {{- /* --reuse-values gives a release from before this value none at all. */}}
  {{- $wait := .Values.cleanupWait | default "5m" }}
  {{- if ne $wait "none" }}
  - --wait-for-kube-proxy={{ $wait }}
  {{- with (include "kube-sluice.givenConfig" . | fromYaml).metricsBindAddress }}
  - {{ printf "--metrics-bind-address=%s" . | quote }}
  {{- end }}
  {{- end }}
  terminationMessagePolicy: FallbackToLogsOnError
  securityContext: {{- include "kube-sluice.securityContext" (list "NET_ADMIN") | nindent 4 }}
  {{- if .Values.xtablesLock }}
  volumeMounts:
  - {name: xtables-lock, mountPath: /run/xtables.lock}
  {{- end }}
# A DaemonSet's pod may not end, so this one idles, and is ready once its node is clean.
containers:
- name: done
  image: {{ quote .Values.cleanupIdleImage }}
  securityContext: {{- include "kube-sluice.securityContext" list | nindent 4 }}
{{- end }}
