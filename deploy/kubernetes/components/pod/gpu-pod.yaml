apiVersion: apps/v1
kind: StatefulSet
metadata: {name: any}
spec:
  podManagementPolicy: Parallel
  # Weights and compiled kernels outlive a restart.
  volumeClaimTemplates:
    - metadata: {name: cache}
      spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 100Gi}}}
  template:
    spec:
      tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
      volumes: [{name: shm, emptyDir: {medium: Memory}}]
      containers:
        - name: kvbaton
          # No CPU limit: throttling the thread that launches steps would idle the GPU.
          resources: {requests: {cpu: 8, memory: 32Gi}, limits: {nvidia.com/gpu: 1}}
          volumeMounts: [{name: shm, mountPath: /dev/shm}]
