apiVersion: apps/v1
kind: StatefulSet
metadata: {name: any}
spec:
  template:
    spec:
      terminationGracePeriodSeconds: 120
      automountServiceAccountToken: false
      # A Service named kvbaton would set KVBATON_PORT, which is read as a flag.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: kvbaton
          image: kvbaton
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          envFrom: [{configMapRef: {name: kvbaton}}]
          env:
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            - {name: KVBATON_CLUSTER_SECRET, valueFrom: {secretKeyRef: {name: kvbaton-keys, key: cluster-secret}}}
            - {name: KVBATON_API_KEY, valueFrom: {secretKeyRef: {name: kvbaton-keys, key: api-key}}}
            - {name: HF_TOKEN, valueFrom: {secretKeyRef: {name: kvbaton-keys, key: hf-token, optional: true}}}
          volumeMounts: [{name: cache, mountPath: /home/kvbaton/.cache}]
