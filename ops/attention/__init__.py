"""Registers the attention ops, and chooses the route of each call."""
