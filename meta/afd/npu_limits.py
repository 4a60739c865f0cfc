"""The limits that only the device puts on an exchange. They are those of Atlas A3."""

from torch_npu_ext.meta.afd.schedulers import refuse

_LIMITS = {
    "hidden_size": (1024, 8192),
    "batch_size": (1, 512),
    "top_k": (1, 16),
    "experts": (1, 1024),
    "shared experts": (0, 4),
    "micro_batches": (1, 1),
    "micro_batches times batch_size": (1, 512),
    "ranks": (2, 768),
    "the layer count of expert_rank_table": (1, 1),
    "the row stride of token_data_shape": (1024, 8320),
    "the length of the group's name": (1, 127),
    "layers times experts on one FFN rank": (1, 8192),
}


def _broken(values: dict[str, int]) -> list[tuple[str, int, str]]:
    broken = []
    for name, value in values.items():
        lowest, highest = _LIMITS[name]
        if not lowest <= value <= highest:
            allowed = f"only {lowest}" if lowest == highest else f"{lowest} to {highest}"
            broken.append((name, value, f"the NPU takes {allowed}"))
    return broken


def broken_limits(values: dict[str, int]) -> list[str]:
    return [f"{name} is {value}, but {rule}" for name, value, rule in _broken(values)]


def check_limits(op: str, values: dict[str, int]) -> None:
    for broken in _broken(values):
        refuse(op, *broken)
