# What the pods have in common. It is a component so that a recipe can apply it to pods that it adds.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - {path: every-pod.yaml, target: {kind: Deployment|StatefulSet}}
  - {path: gpu-pod.yaml, target: {kind: StatefulSet}}
  - {path: node-probes.yaml, target: {kind: StatefulSet, name: prefiller|decoder}}
