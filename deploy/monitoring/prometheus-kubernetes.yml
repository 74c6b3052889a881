# For Kubernetes: add this job and the rules to your Prometheus.
rule_files: [rules.yml]
scrape_configs:
  - job_name: kvbaton
    scrape_interval: 15s
    kubernetes_sd_configs:
      - role: pod
        selectors: [{role: pod, label: app.kubernetes.io/name=kvbaton}]
    relabel_configs:
      - {source_labels: [__meta_kubernetes_pod_container_port_name], regex: http, action: keep}
      - {source_labels: [__meta_kubernetes_pod_label_app_kubernetes_io_component], target_label: role}
      - {source_labels: [__meta_kubernetes_namespace], target_label: namespace}
      - {source_labels: [__meta_kubernetes_pod_name], target_label: pod}
