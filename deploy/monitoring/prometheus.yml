# For Compose. The rules and the dashboard need only the job's name and the `role` label.
global: {scrape_interval: 5s, evaluation_interval: 15s}
rule_files: [rules.yml]
scrape_configs:
  - job_name: kvbaton
    dns_sd_configs:
      - {names: [router], type: A, port: 8000}
      - {names: [prefiller], type: A, port: 8100}
      - {names: [decoder], type: A, port: 8200}
    relabel_configs:
      - {source_labels: [__meta_dns_name], target_label: role}
