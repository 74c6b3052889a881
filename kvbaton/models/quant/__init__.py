"""Quantized checkpoints: a file for each format, and what they share."""
