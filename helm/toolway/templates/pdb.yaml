{{- if include "toolway.severalPods" . }}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "toolway.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      {{- include "toolway.selector" . | nindent 6 }}
{{- end }}
