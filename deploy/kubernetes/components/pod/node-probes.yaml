apiVersion: apps/v1
kind: StatefulSet
metadata: {name: any}
spec:
  template:
    spec:
      containers:
        - name: kvbaton
          # An hour to download, load and compile.
          startupProbe: {httpGet: {path: /health, port: http}, periodSeconds: 5, failureThreshold: 720}
          readinessProbe: {httpGet: {path: /health, port: http}, periodSeconds: 5, timeoutSeconds: 5}
          # A stalled node does not exit by itself.
          livenessProbe: {httpGet: {path: /health, port: http}, timeoutSeconds: 5}
