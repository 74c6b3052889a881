"""The gRPC protocol. `scripts/generate-wire` writes `v1` from `proto/`."""
