{{- if .Values.standalone }}
{{- with .Values.monitoring.podMonitor }}
{{- if .enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "slotcar.metadata" (list $ "" "") | nindent 2 }}
    {{- with .labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  selector:
    matchLabels: {{- include "slotcar.selector" (list $ "") | nindent 6 }}
  podMetricsEndpoints:
    - port: metrics
      interval: {{ .interval }}
      # The alerts and the dashboard select by these.
      relabelings:
        - {action: replace, targetLabel: job, replacement: slotcar}
        - {action: replace, targetLabel: release, sourceLabels: [__meta_kubernetes_pod_label_app_kubernetes_io_instance]}
        - {action: replace, targetLabel: component, sourceLabels: [__meta_kubernetes_pod_label_app_kubernetes_io_component]}
{{- end }}
{{- end }}

{{- with .Values.monitoring.prometheusRule }}
{{- if .enabled }}
{{- $settings := . }}
{{- $group := first ($.Files.Get "files/alerts.yaml" | fromYaml).groups }}
{{- $scope := printf "job=\"slotcar\", namespace=%q, release=%q" $.Release.Namespace $.Release.Name }}
{{- $rules := list }}
{{- $names := list }}
{{- range $rule := $group.rules }}
{{- $names = append $names $rule.alert }}
{{- $own := get $settings.alerts $rule.alert | default dict }}
{{- $expr := replace "job=\"slotcar\"" $scope (trim $rule.expr) }}
{{- if hasKey $own "threshold" }}
{{- if not (regexMatch "[<>] [0-9.e]+$" $expr) }}{{ fail (printf "the alert %s has no threshold" $rule.alert) }}{{ end }}
{{- $expr = regexReplaceAll "[0-9.e]+$" $expr (toString $own.threshold) }}
{{- end }}
{{- $_ := mergeOverwrite $rule (pick $own "for") (dict
  "expr" $expr
  "labels" (merge (pick $own "severity") $settings.alertLabels)
  "annotations" (dict "runbook_url" (replace "docs/runbooks.md" $settings.runbookUrl $rule.annotations.runbook_url))) }}
{{- if dig "enabled" true $own }}{{ $rules = append $rules $rule }}{{ end }}
{{- end }}
{{- range keys .alerts }}
{{- if not (has . $names) }}{{ fail (printf "there is no alert %s; the alerts are %s" . (join ", " $names)) }}{{ end }}
{{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "slotcar.metadata" (list $ "" "") | nindent 2 }}
    {{- with .labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  groups:
    - name: {{ $group.name }}
      rules: {{- toYaml $rules | nindent 8 }}
{{- end }}
{{- end }}

{{- with .Values.monitoring.dashboard }}
{{- if .enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "slotcar.metadata" (list $ "-dashboard" "") | nindent 2 }}
    {{- with .labels }}{{ toYaml . | nindent 4 }}{{ end }}
  {{- with .annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
data:
  slotcar.json: | {{- $.Files.Get "files/dashboard.json" | nindent 4 }}
{{- end }}
{{- end }}
{{- end }}
