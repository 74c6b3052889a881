# A cluster on this host's CPUs, with Prometheus and Grafana. docs/deployment.md says how to run it.
name: kvbaton

x-kvbaton: &kvbaton
  image: kvbaton:cpu
  build:
    context: ..
    dockerfile: deploy/Dockerfile
    args: {BASE: "ubuntu:24.04", EXTRAS: "", TORCH_INDEX: "https://download.pytorch.org/whl/cpu"}
  environment:
    KVBATON_CLUSTER_SECRET: ${KVBATON_CLUSTER_SECRET:?make one with openssl rand -hex 32}
    KVBATON_API_KEY:
    HF_TOKEN:
  volumes: ["cache:/home/kvbaton/.cache"]
  shm_size: 1gb
  stop_grace_period: 30s
  restart: unless-stopped
x-model: &model ${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}

services:
  router:
    <<: *kvbaton
    command: [router, *model, --host=0.0.0.0, "--prefill=prefiller:9100", "--decode=decoder:9200"]
    ports: ["127.0.0.1:8000:8000", "127.0.0.1:50051:50051"]
  prefiller:
    <<: *kvbaton
    command: [prefiller, *model, --host=0.0.0.0, --fabric=tcp]
  decoder:
    <<: *kvbaton
    command: [decoder, *model, --host=0.0.0.0, --fabric=tcp]
  prometheus:
    image: prom/prometheus:v3.5.0
    volumes: ["./monitoring:/etc/prometheus:ro"]
    ports: ["127.0.0.1:9090:9090"]
  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/kvbaton.json
    volumes:
      - ./monitoring/dashboard.json:/etc/grafana/kvbaton.json:ro
      - ./monitoring/grafana-datasource.yaml:/etc/grafana/provisioning/datasources/prometheus.yaml:ro
    ports: ["127.0.0.1:3000:3000"]

volumes:
  cache:
