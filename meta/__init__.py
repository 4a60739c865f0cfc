"""Checks and output shapes, shared by the fake and the real kernels."""
