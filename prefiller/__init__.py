"""The duty that serves KV to other nodes."""
