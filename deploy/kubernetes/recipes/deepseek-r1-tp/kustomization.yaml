# DeepSeek-R1 for the lowest latency: one prefiller and three decoders, each tensor-parallel over eight H200s.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../../base]
components: [../../components/eight-gpus]
configMapGenerator:
  - {name: kvbaton, behavior: merge, literals: [MODEL=deepseek-ai/DeepSeek-R1]}
patches:
  - target: {kind: StatefulSet}
    patch: |-
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --tensor-parallel-size=8}
