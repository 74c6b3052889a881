"""Sizing by simulation: the real scheduler and routing policy, on step times that were measured. No torch."""
