"""varlen_attn and write_kv_cache on the NPU. `padded` also serves `portable` on other devices."""
