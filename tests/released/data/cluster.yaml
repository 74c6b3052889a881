# kvbaton serve --config cluster.yaml
model: Qwen/Qwen3-8B
served-model-name: [qwen, default]
prefillers: 2
decoders: 3
decode_tp: 2
port: 8080
policy: round_robin
max-model-len: 32k
gpu-memory-utilization: 0.85
enable-prefix-caching: false
enable-log-requests: yes
trust-remote-code: true
api-key:
  - first
  - second
queue-timeout:
speculative-config:
  method: ngram
  num_speculative_tokens: 3
