"""Checks and times whole models under a compile backend. `tweak` is the one public name."""

from torch_npu_ext.bench.models.tweaks import tweak

__all__ = ["tweak"]
