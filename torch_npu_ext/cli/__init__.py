"""The npu-ext command."""
