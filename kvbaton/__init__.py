"""Disaggregated LLM serving. CONTRIBUTING.md says what each package does."""
