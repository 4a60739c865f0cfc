"""Splits a mixture-of-experts model of transformers between attention ranks and FFN ranks."""
