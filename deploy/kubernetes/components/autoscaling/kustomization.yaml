# Each role scales on what it runs out of. deploy/monitoring has the rules and the adapter for these metrics.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [autoscalers.yaml]
patches:
  # Otherwise every apply would undo the autoscalers' work.
  - target: {name: router|prefiller|decoder, kind: Deployment|StatefulSet}
    patch: |-
      - {op: remove, path: /spec/replicas}
