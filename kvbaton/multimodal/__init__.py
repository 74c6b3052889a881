"""Images: decoding them, scaling them for the encoder, and caching their embeddings."""
