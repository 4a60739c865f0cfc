"""The private names of torch, torch_npu and torchair that we need.

No other package but the simulator may use one. tests/compat/ enforces that, and probes each name
used here, so that a rename in a new release fails a test. Importing this module imports no torch.
"""
