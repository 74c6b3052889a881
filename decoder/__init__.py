"""The duty that owns requests: it fetches their KV, decodes them and streams their tokens."""
