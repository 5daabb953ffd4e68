{{- /* Deleting a CRD deletes every policy, which would open Services. So uninstalling keeps them. */}}
{{- if .Values.crds }}
{{- $keep := dict "metadata" (dict "annotations" (dict "helm.sh/resource-policy" "keep")) }}
{{- range $path, $_ := .Files.Glob "manifests/crds/*.yaml" }}
{{- if not (include "kube-sluice.isAnothersCRD" (list $ $path)) }}
{{- include "kube-sluice.shared" (list $ $path $keep) }}
{{- end }}
{{- end }}
{{- end }}
