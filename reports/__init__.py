"""The result model, and what is rendered from it."""
