"""Finds a model's config and weights, and matches them to its graph. No weight is read whole."""
