apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: prefiller
  labels: &labels {app.kubernetes.io/name: kvbaton, app.kubernetes.io/component: prefiller}
spec:
  replicas: 1
  serviceName: prefiller
  selector: {matchLabels: *labels}
  template:
    metadata: {labels: *labels}
    spec:
      containers:
        - name: kvbaton
          args: [prefiller, $(MODEL), --host=$(POD_IP), --drain-timeout=100]
          ports: [{name: http, containerPort: 8100}, {name: grpc, containerPort: 9100}]
---
apiVersion: v1
kind: Service
metadata: {name: prefiller}
spec:
  clusterIP: None
  # Routers check health themselves, and must still reach a node that drains.
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/name: kvbaton, app.kubernetes.io/component: prefiller}
  ports: [{name: grpc, port: 9100}]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: prefiller}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: kvbaton}
    matchExpressions: [{key: app.kubernetes.io/component, operator: In, values: [prefiller]}]
