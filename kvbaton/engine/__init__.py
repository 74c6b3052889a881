"""Runs the scheduler's batches on a device, two steps at a time."""
