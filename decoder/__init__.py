"""The decode node: reserves pages, waits on counters, decodes and streams."""
