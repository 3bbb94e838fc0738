"""Finds the rows of a batch, and cuts it between them."""
