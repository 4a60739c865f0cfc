"""Checks and shapes of the attention ops, and the terms in which a route is written."""
