"""Benchmarks behind `npu-ext bench` and the demo."""
