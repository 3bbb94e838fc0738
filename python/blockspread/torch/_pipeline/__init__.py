"""Runs a batch's micro-batches through the stages, and joins their results."""
