"""Spreads and pipelines every model type of transformers. `make sweep` runs it."""
