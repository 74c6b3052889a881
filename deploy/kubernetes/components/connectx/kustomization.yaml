# KV over ConnectX, through NVIDIA's network operator. Use your own names for its resource, and for the
# secondary network that gives the card an IP address in the pod.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: StatefulSet}
    patch: |-
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --fabric=verbs}
      - {op: add, path: /spec/template/spec/containers/0/resources/limits/rdma~1rdma_shared_device_a, value: 1}
      - {op: add, path: /spec/template/metadata/annotations, value: {k8s.v1.cni.cncf.io/networks: rdma}}
