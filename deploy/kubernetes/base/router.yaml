apiVersion: apps/v1
kind: Deployment
metadata:
  name: router
  labels: &labels {app.kubernetes.io/name: kvbaton, app.kubernetes.io/component: router}
spec:
  replicas: 2
  selector: {matchLabels: *labels}
  template:
    metadata: {labels: *labels}
    spec:
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector: {matchLabels: *labels}
      volumes: [{name: cache, emptyDir: {}}]
      containers:
        - name: kvbaton
          args: [router, $(MODEL), --host=0.0.0.0, "--prefill=prefiller:9100", "--decode=decoder:9200", --drain-timeout=100]
          ports: [{name: http, containerPort: 8000}, {name: grpc, containerPort: 50051}]
          resources: {requests: {cpu: 2, memory: 2Gi}}
          startupProbe: {tcpSocket: {port: http}, periodSeconds: 2, failureThreshold: 150}
          readinessProbe: {httpGet: {path: /health, port: http}, periodSeconds: 2, timeoutSeconds: 2}
          # Not /health, which also fails while no decoder is ready. A restart would not cure that.
          livenessProbe: {tcpSocket: {port: http}}
          # A draining router refuses requests, so the Service must have dropped it first.
          lifecycle: {preStop: {sleep: {seconds: 10}}}
---
apiVersion: v1
kind: Service
metadata: {name: router}
spec:
  selector: {app.kubernetes.io/name: kvbaton, app.kubernetes.io/component: router}
  ports:
    - {name: http, port: 8000, targetPort: http}
    - {name: grpc, port: 50051, targetPort: grpc, appProtocol: kubernetes.io/h2c}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: router}
spec:
  maxUnavailable: 1
  selector: {matchLabels: {app.kubernetes.io/name: kvbaton, app.kubernetes.io/component: router}}
