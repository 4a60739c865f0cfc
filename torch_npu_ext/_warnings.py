"""Warnings that are given once per process, whatever the warning filters are."""

import warnings

_given: set[str] = set()


def warn_once(message: str) -> None:
    if message not in _given:
        warnings.warn(message, stacklevel=2)
        _given.add(message)
