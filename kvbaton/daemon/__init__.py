"""A node as a process: its threads, its gRPC services and its signals."""
