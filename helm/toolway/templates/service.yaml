apiVersion: v1
kind: Service
metadata:
  {{- include "toolway.metadata" . | nindent 2 }}
spec:
  selector:
    {{- include "toolway.selector" . | nindent 4 }}
  ports: [{name: http, port: 8080, targetPort: http}]
