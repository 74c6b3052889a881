"""Pages, batching and zombies: integers only, no torch."""
