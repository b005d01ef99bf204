apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "toolway.metadata" . | nindent 2 }}
data:
  {{- merge (dict "toolway.yaml" (include "toolway.config" .)) .Values.plugins | toYaml | nindent 2 }}
