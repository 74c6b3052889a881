"""Images: decoding them, cutting them into tiles, and caching the tiles' embeddings."""
