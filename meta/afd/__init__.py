"""Checks of the AFD ops, and the byte layout of their contexts and windows."""
