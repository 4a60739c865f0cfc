"""Whether the simulator has started, and as which chip. start.py sets both."""

from torch_npu_ext.sim.chips import CHIPS, DEFAULT

is_enabled = False
chip = CHIPS[DEFAULT]
