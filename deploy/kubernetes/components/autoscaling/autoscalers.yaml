apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {name: router}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: router}
  minReplicas: 2
  maxReplicas: 16
  metrics:
    # Its event loop has one core.
    - {type: Resource, resource: {name: cpu, target: {type: AverageValue, averageValue: 600m}}}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {name: prefiller}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: StatefulSet, name: prefiller}
  minReplicas: 1
  maxReplicas: 8
  metrics:
    # Prompts queued or being computed. Raise it by the number of attention groups in a node.
    - type: Pods
      pods: {metric: {name: kvbaton_prefiller_prompts}, target: {type: AverageValue, averageValue: 1500m}}
  # A node takes minutes to load, and loses its prefix cache when it goes.
  behavior:
    scaleUp: {stabilizationWindowSeconds: 60, policies: [{type: Pods, value: 2, periodSeconds: 300}]}
    scaleDown: {stabilizationWindowSeconds: 900, policies: [{type: Pods, value: 1, periodSeconds: 300}]}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {name: decoder}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: StatefulSet, name: decoder}
  minReplicas: 3
  maxReplicas: 24
  metrics:
    # Long contexts run out of pages first, and short ones reach --max-num-seqs.
    - type: Pods
      pods: {metric: {name: kvbaton_decoder_pages_used}, target: {type: AverageValue, averageValue: 700m}}
    - type: Pods
      pods: {metric: {name: kvbaton_decoder_streams}, target: {type: AverageValue, averageValue: "160"}}
  behavior:
    scaleUp: {stabilizationWindowSeconds: 60, policies: [{type: Pods, value: 2, periodSeconds: 300}]}
    scaleDown: {stabilizationWindowSeconds: 900, policies: [{type: Pods, value: 1, periodSeconds: 300}]}
