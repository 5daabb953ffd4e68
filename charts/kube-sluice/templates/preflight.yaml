{{- /*
A hook that stops Helm before the strict mode changes a verdict. It runs before the release's own
objects exist, so it brings an account and a role of its own.
*/}}
{{- if and (include "kube-sluice.bringsInStrict" .) (not .Values.acceptVerdictChanges) }}
{{- $nodes := lookup "v1" "Node" "" "" | dig "items" list }}
{{- /* With no Nodes there is no traffic, and nowhere to run. `helm template` sees no cluster at all. */}}
{{- $seesCluster := lookup "v1" "Namespace" "" "kube-system" }}
{{- if or $nodes (not $seesCluster) }}
{{- $name := "kube-sluice-preflight" }}
{{- $hook := dict "helm.sh/hook" "pre-install,pre-upgrade" "helm.sh/hook-delete-policy" "before-hook-creation,hook-succeeded" }}
{{- range regexSplit "(?m)^---$" (.Files.Get "manifests/rbac.yaml") -1 }}
{{- $object := fromYaml . }}
{{- $metadata := dict "name" $name "annotations" (merge (dict "helm.sh/hook-weight" "-1") $hook) }}
{{- if eq $object.kind "ServiceAccount" }}
{{- $_ := set $metadata "namespace" $.Release.Namespace }}
{{- else if eq $object.kind "ClusterRoleBinding" }}
{{- $_ := set $object.roleRef "name" $name }}
{{- $_ = set $object "subjects" (list (dict "kind" "ServiceAccount" "name" $name "namespace" $.Release.Namespace)) }}
{{- end }}
---
{{ set $object "metadata" $metadata | toYaml }}
{{- end }}
---
apiVersion: v1
kind: Pod
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  # The DaemonSet would adopt a pod that had its label.
  labels:
    app.kubernetes.io/name: {{ $name }}
  annotations:
    {{- toYaml $hook | nindent 4 }}
    helm.sh/hook-output-log-policy: hook-failed
spec:
  restartPolicy: Never
  serviceAccountName: {{ $name }}
  # There may be no CNI, no proxy and no cluster DNS yet.
  hostNetwork: true
  dnsPolicy: Default
  enableServiceLinks: false
  nodeSelector: {{- merge dict .Values.nodeSelector (dict "kubernetes.io/os" "linux") | toYaml | nindent 4 }}
  {{- with .Values.affinity }}
  affinity: {{- toYaml . | nindent 4 }}
  {{- end }}
  tolerations: {{- include "kube-sluice.preflightTolerations" $nodes | trim | nindent 2 }}
  {{- with .Values.image.pullSecrets }}
  imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
  {{- end }}
  containers:
  - name: preflight
    image: {{ include "kube-sluice.image" . | quote }}
    imagePullPolicy: {{ .Values.image.pullPolicy }}
    args:
    - --preflight
    - {{ include "kube-sluice.masterFlag" . | quote }}
    resources: {{- toYaml .Values.resources | nindent 6 }}
    terminationMessagePolicy: FallbackToLogsOnError
    securityContext:
      {{- include "kube-sluice.securityContext" list | nindent 6 }}
      seccompProfile:
        type: RuntimeDefault
{{- end }}
{{- end }}
