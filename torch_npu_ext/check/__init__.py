"""`npu-ext doctor --check`: the routes, and what they assume of the vendor, against float64."""
