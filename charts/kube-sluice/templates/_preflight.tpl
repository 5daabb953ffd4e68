{{/* The source-range mode that a list of arguments sets. The last one counts. */}}
{{- define "kube-sluice.modeOf" }}
{{- with regexFindAll "--source-range-mode[= ]\\S+" (join " " .) -1 }}
{{- regexReplaceAll "^--source-range-mode." (last .) "" }}
{{- end }}
{{- end }}

{{/* Prints something if this install or upgrade starts the strict mode where it does not run yet. */}}
{{- define "kube-sluice.bringsInStrict" }}
{{- $wanted := include "kube-sluice.modeOf" .Values.extraArgs | default .Values.sourceRangeMode }}
{{- $daemonSet := lookup "apps/v1" "DaemonSet" .Release.Namespace "kube-sluice" }}
{{- $installed := "" }}
{{- range dig "spec" "template" "spec" "containers" list $daemonSet }}
{{- if eq .name "kube-sluice" }}
{{- $installed = include "kube-sluice.modeOf" .args }}
{{- end }}
{{- end }}
{{- if and (eq $wanted "strict") (ne $installed "strict") (not .Values.cleanup) }}yes{{ end }}
{{- end }}

{{/*
Tolerates every taint on a list of Nodes but those of a node that is down, where the pod would never
start. With no list, it tolerates all.
*/}}
{{- define "kube-sluice.preflightTolerations" }}
{{- if . }}
{{- $keys := list "node.kubernetes.io/not-ready" }}
{{- range . }}
{{- range dig "spec" "taints" list . }}
{{- $keys = append $keys .key | uniq }}
{{- end }}
{{- end }}
{{- range without $keys "node.kubernetes.io/unreachable" "node.kubernetes.io/out-of-service" }}
- {key: {{ quote . }}, operator: Exists}
{{- end }}
{{- else }}
- operator: Exists
{{- end }}
{{- end }}
