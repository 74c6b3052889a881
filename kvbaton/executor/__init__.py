"""A node of several ranks: their processes, and how they keep step with the first."""
