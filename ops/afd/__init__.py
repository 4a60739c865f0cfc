"""Registers the AFD ops."""
