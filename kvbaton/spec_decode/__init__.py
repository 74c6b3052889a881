"""Speculative decoding: the drafters, their weights, and how many tokens to draft."""
