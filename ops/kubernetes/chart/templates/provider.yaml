{{- with .Values.provider }}
{{- if .enabled }}
{{- $me := list $ "provider" }}
{{- $name := printf "%s-provider" $.Release.Name }}
{{- $pods := dict }}
{{- range $kind, $pod := .pods }}
{{- $pull := dict "pod" (dict "spec" (dict "imagePullSecrets" $.Values.imagePullSecrets)) }}
{{- $_ := set $pods $kind (merge (deepCopy $pod) $pull) }}
{{- end }}
{{- if not $pods }}{{ fail "name at least one kind of pod under `provider.pods`" }}{{ end }}
{{- $clusters := dict .cluster (dict "namespace" $.Release.Namespace "network" .network "labels" .labels) }}
{{- $file := toYaml (dict "name" $.Release.Name "image" $.Values.image "pool" .pool "clusters" $clusters "pods" $pods) }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}
data:
  pods.yaml: {{ quote $file }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
spec:
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {{- include "astraray.labels" $me | nindent 6 }}
  template:
    metadata:
      labels: {{- include "astraray.labels" $me | nindent 8 }}
      annotations:
        astraray/settings: {{ sha256sum $file }}
    spec:
      {{- include "astraray.pod" $me | nindent 6 }}
      serviceAccountName: {{ $name }}
      containers:
        - {{- include "astraray.container" $me | nindent 10 }}
          args: [kubernetes, /etc/astraray/pods.yaml, "--metrics=$(POD_IP):7490"]
          ports:
            - {name: metrics, containerPort: 7490}
          volumeMounts:
            - {name: home, mountPath: /var/lib/astraray}
            - {name: settings, mountPath: /etc/astraray, readOnly: true}
      volumes:
        - {name: home, emptyDir: {}}
        - {name: settings, configMap: {name: {{ $name }}}}
{{- end }}
{{- end }}
