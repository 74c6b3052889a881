"""Settings, errors and plumbing that every layer uses. No torch."""
