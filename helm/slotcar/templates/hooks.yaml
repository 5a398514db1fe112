{{- if .Values.standalone }}
{{- $fullname := include "slotcar.fullname" . }}
{{- $config := include "slotcar.agentConfig" . }}
{{- $role := merge (dict "resources" .Values.hooks.resources) (omit .Values.agent "resources" "affinity" "topologySpreadConstraints") }}

{{- $files := dict "service.yaml" $config "roster.yaml" (include "slotcar.roster" .) }}
{{- $check := list "deploy" "check" "--url" (include "slotcar.agentsUrl" .) "--roster" "/etc/slotcar/config/roster.yaml" }}
{{- range $name, $version := include "slotcar.versions" . | fromJson }}
{{- $_ := set $files (printf "rules-%s.yaml" $name) $version.rules }}
{{- $check = concat $check (list "--rules" (printf "%s=/etc/slotcar/config/rules-%s.yaml" $name $name)) }}
{{- end }}
{{- $hooks := dict
  "guard" (dict "on" "pre-upgrade,pre-rollback" "files" $files "args" $check)
  "cleanup" (dict "on" "post-delete" "files" (pick $files "service.yaml") "args" (list "slots" "drop" "--all" "--yes" "--wait" "2m")) }}

{{- range $name, $hook := $hooks }}
{{- if (get $.Values.hooks $name).enabled }}
---
# A hook brings its own files: the release's are not yet updated, or already gone.
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "slotcar.metadata" (list $ (print "-" $name) $name) | nindent 2 }}
  annotations:
    helm.sh/hook: {{ $hook.on }}
    helm.sh/hook-weight: "-1"
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
data: {{ toJson $hook.files }}
---
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "slotcar.metadata" (list $ (print "-" $name) $name) | nindent 2 }}
  annotations:
    helm.sh/hook: {{ $hook.on }}
    # A failed Job stays, since its log says why.
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  backoffLimit: 0
  activeDeadlineSeconds: 240
  template:
    metadata:
      labels: {{- merge (include "slotcar.selector" (list $ $name) | fromYaml) $role.podLabels | toYaml | nindent 8 }}
      {{- with $role.podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      restartPolicy: Never
      {{- include "slotcar.podSpec" (list $ $role) | nindent 6 }}
        - {name: config, configMap: {name: {{ $fullname }}-{{ $name }}}}
      containers:
        - name: {{ $name }}
          args: {{ toJson $hook.args }}
          {{- include "slotcar.container" (list $ $role false (list "PS_ADMIN_TOKEN" "PS_DATABASE_URI")) | nindent 10 }}
            - {name: config, mountPath: /etc/slotcar/config, readOnly: true}
{{- end }}
{{- end }}
---
{{- $tester := merge (dict "resources" .Values.hooks.resources) (pick .Values.server "nodeSelector" "tolerations") }}
apiVersion: v1
kind: Pod
metadata:
  {{- include "slotcar.metadata" (list . "-test" "test") | nindent 2 }}
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  restartPolicy: Never
  {{- include "slotcar.podSpec" (list . $tester) | nindent 2 }}
    - {name: config, configMap: {name: {{ $fullname }}-server}}
  containers:
    - name: test
      args:
        - deploy
        - wait
        - {{ quote .Values.rules.target }}
        - --timeout=1m
        - --url
        - http://{{ $fullname }}.{{ .Release.Namespace }}.svc:{{ .Values.server.service.port }}
      {{- $_ := merge $tester (pick .Values.server "extraEnv" "extraEnvFrom") }}
      {{- include "slotcar.container" (list . $tester false (list "PS_ADMIN_TOKEN")) | nindent 6 }}
        - {name: config, mountPath: /etc/slotcar/config, readOnly: true}
{{- end }}
