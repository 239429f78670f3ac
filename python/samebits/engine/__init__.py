"""The LLM: generation, scoring and new weights."""
