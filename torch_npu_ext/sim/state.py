"""Whether the simulator has started. start.py sets it, and the modules that it loads read it."""

is_enabled = False
