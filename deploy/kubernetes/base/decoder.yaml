apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: decoder
  labels: &labels {app.kubernetes.io/name: kvbaton, app.kubernetes.io/component: decoder}
spec:
  replicas: 3
  serviceName: decoder
  selector: {matchLabels: *labels}
  template:
    metadata: {labels: *labels}
    spec:
      containers:
        - name: kvbaton
          args: [decoder, $(MODEL), --host=$(POD_IP), --drain-timeout=100]
          ports: [{name: http, containerPort: 8200}, {name: grpc, containerPort: 9200}]
---
apiVersion: v1
kind: Service
metadata: {name: decoder}
spec:
  clusterIP: None
  # Routers check health themselves, and must still reach a node that drains.
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/name: kvbaton, app.kubernetes.io/component: decoder}
  ports: [{name: grpc, port: 9200}]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: decoder}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: kvbaton}
    matchExpressions: [{key: app.kubernetes.io/component, operator: In, values: [decoder, decoder-peer]}]
