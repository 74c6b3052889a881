# Qwen3-Coder-480B in FP8: one prefiller and three decoders, each on eight H200s.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../../base]
components: [../../components/eight-gpus]
configMapGenerator:
  - {name: kvbaton, behavior: merge, literals: [MODEL=Qwen/Qwen3-Coder-480B-A35B-Instruct-FP8]}
patches:
  # Experts stay whole, because an eighth of one is no whole number of FP8 blocks.
  - target: {kind: StatefulSet}
    patch: |-
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --tensor-parallel-size=8}
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --enable-expert-parallel}
