apiVersion: 1
providers:
  - {name: Toolway, type: file, options: {path: /etc/grafana/dashboards}}
