# DeepSeek-R1 for throughput, with data-parallel attention and expert parallelism: one prefiller on eight H200s,
# and three decoders on sixteen each. The pods decoder-N and decoder-peer-N are the two hosts of one decoder.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../../base, decoder-peer.yaml]
components: [../../components/pod, ../../components/eight-gpus]
configMapGenerator:
  - {name: kvbaton, behavior: merge, literals: [MODEL=deepseek-ai/DeepSeek-R1]}
patches:
  - target: {kind: StatefulSet, name: prefiller}
    patch: |-
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --data-parallel-size=8}
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --enable-expert-parallel}
  - target: {kind: StatefulSet, name: decoder}
    patch: |-
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --master-addr=$(POD_IP)}
  - target: {kind: StatefulSet, name: decoder|decoder-peer}
    patch: |-
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --nnodes=2}
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --data-parallel-size=16}
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --enable-expert-parallel}
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --max-num-seqs=64}
      - {op: add, path: /spec/template/spec/containers/0/env/-, value: {name: GLOO_SOCKET_IFNAME, value: eth0}}
      - {op: add, path: /spec/template/spec/containers/0/env/-, value: {name: NCCL_SOCKET_IFNAME, value: eth0}}
