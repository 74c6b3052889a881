"""LoRA adapters: reading them, keeping them on the host, and loading them into slots."""
