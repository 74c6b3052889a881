"""The HTTP and gRPC APIs, each a thin layer over the router's one request path."""
