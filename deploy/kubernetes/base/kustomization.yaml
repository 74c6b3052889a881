# Two routers, one prefiller and three decoders of one GPU each. docs/deployment.md says what to set.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [router.yaml, prefiller.yaml, decoder.yaml, network-policy.yaml]
components: [../components/pod]
configMapGenerator:
  - name: kvbaton
    literals: [MODEL=Qwen/Qwen3-8B, KVBATON_LOG_FORMAT=json]
