"""Attention for mods outside the closed set, which runs the Python function itself."""
