"""Images: reading them, and the families of models that take them. Only an encoder imports torch."""
