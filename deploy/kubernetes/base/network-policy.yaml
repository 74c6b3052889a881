# Nodes hear only from the cluster's own pods, and on /metrics from the monitoring namespace.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: kvbaton}
spec:
  podSelector: {matchLabels: {app.kubernetes.io/name: kvbaton}}
  policyTypes: [Ingress]
  ingress:
    # Any port, because the fabric and NCCL choose their own.
    - from: [{podSelector: {matchLabels: {app.kubernetes.io/name: kvbaton}}}]
    - from: [{namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: monitoring}}}]
      ports: [{port: http}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: router}
spec:
  podSelector: {matchLabels: {app.kubernetes.io/name: kvbaton, app.kubernetes.io/component: router}}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: http}, {port: grpc}]
