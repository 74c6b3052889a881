"""The front door: gRPC and OpenAI HTTP over one request path. No torch."""
