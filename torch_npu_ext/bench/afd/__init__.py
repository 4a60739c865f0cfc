"""`npu-ext bench afd`."""
