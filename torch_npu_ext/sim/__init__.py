"""A simulated Ascend: the real torch_npu and torchair, over a stand-in for CANN.

The names in `__all__` are public. Importing this module starts nothing.
"""

from torch_npu_ext.sim.counting import counters
from torch_npu_ext.sim.ge.dump import dump_graphs
from torch_npu_ext.sim.start import enable, is_enabled
from torch_npu_ext.sim.user_ops import register_op

__all__ = ["counters", "dump_graphs", "enable", "is_enabled", "register_op"]
