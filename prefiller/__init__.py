"""The prefill node: admits prompts, runs their chunks and feeds the sender."""
