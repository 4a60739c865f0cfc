"""Builds generated C++ into shared libraries, and keeps them on disk."""
