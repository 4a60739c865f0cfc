"""What runs behind the AFD ops: each device's kernels, and the windows between ranks."""
