"""Sizing by simulation: real nodes and routing policy, on step times that were measured. No torch."""
