{{- define "kube-sluice.labels" -}}
app.kubernetes.io/name: kube-sluice
app.kubernetes.io/instance: {{ .Release.Name }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "kube-sluice.image" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end }}

{{- define "kube-sluice.masterFlag" -}}
--master={{ required "Set apiServer to the API server's own URL, such as https://192.0.2.1:6443. Nothing serves the `kubernetes` Service until a proxy runs." .Values.apiServer }}
{{- end }}

{{/*
Prints each object in a file of manifests/, for this release. It takes a list: the root context,
the file's path, and fields to merge into each object.
*/}}
{{- define "kube-sluice.shared" }}
{{- $root := index . 0 }}
{{- $text := $root.Files.Get (index . 1) | required (printf "the chart lacks %s" (index . 1)) }}
{{- $overrides := index . 2 }}
{{- range regexSplit "(?m)^---$" $text -1 }}
{{- with fromYaml . }}
{{- $metadata := dict "labels" (include "kube-sluice.labels" $root | fromYaml) }}
{{- if has .kind (list "ServiceAccount" "PodMonitor" "PrometheusRule") }}
{{- $_ := set $metadata "namespace" $root.Release.Namespace }}
{{- end }}
{{- range .subjects }}
{{- $_ := set . "namespace" $root.Release.Namespace }}
{{- end }}
---
{{ mergeOverwrite . (dict "metadata" $metadata) (deepCopy $overrides) | toYaml }}
{{- end }}
{{- end }}
{{- end }}

{{/* A node that loses its pod keeps rules that nothing updates, ahead of kube-proxy's. */}}
{{- define "kube-sluice.refuseLateCanary" }}
{{- $installed := lookup "apps/v1" "DaemonSet" .Release.Namespace "kube-sluice" }}
{{- if and .Values.rollout.canary $installed }}
{{- if not (dig "spec" "template" "spec" "nodeSelector" "kube-sluice/canary" "" $installed) }}
{{- fail "rollout.canary cannot be turned on now: the nodes without the label would keep rules that nothing updates. Clean up and uninstall first." }}
{{- end }}
{{- end }}
{{- end }}

{{/*
Prints something if the file's CRD is in the cluster and is not this release's, since Helm refuses
to install over that. It takes a list: the root context, and the file's path.
*/}}
{{- define "kube-sluice.isAnothersCRD" }}
{{- $root := index . 0 }}
{{- with dig "metadata" "name" "" ($root.Files.Get (index . 1) | fromYaml) }}
{{- with lookup "apiextensions.k8s.io/v1" "CustomResourceDefinition" "" . }}
{{- $name := dig "metadata" "annotations" "meta.helm.sh/release-name" "" . }}
{{- $namespace := dig "metadata" "annotations" "meta.helm.sh/release-namespace" "" . }}
{{- if or (ne $name $root.Release.Name) (ne $namespace $root.Release.Namespace) }}yes{{ end }}
{{- end }}
{{- end }}
{{- end }}
