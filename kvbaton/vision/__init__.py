"""The public names of `kvbaton.multimodal`."""
