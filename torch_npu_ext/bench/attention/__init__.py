"""`npu-ext bench attention` and `npu-ext demo`."""
