"""The nodes behind a router, and which of them takes a request."""
