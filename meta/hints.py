"""What a caller knows about a call on an NPU, and a kernel cannot see from its other arguments."""

import functools
from typing import NamedTuple

_FLAGS = ("in_graph", "learned", "ignores_row_max", "no_lse_grad")
_MARK = "mark="
ALL_PARTIAL = "partial"  # the mark of lists that leave every pair to the mask mod


class Hints(NamedTuple):
    """Travels as the words of the ops' `hints` string (see docs/format.md)."""

    in_graph: bool = False  # so the kernel must not read the device's memory on the host
    learned: bool = False  # a captured tensor needs a gradient
    ignores_row_max: bool = False  # row_max and row_sum need only add up to lse
    no_lse_grad: bool = False  # grad_lse is all zeros
    mark: str = ""  # the band from which the block lists were made, or ALL_PARTIAL

    def __str__(self) -> str:
        words = [flag for flag in _FLAGS if getattr(self, flag)]
        return " ".join([*words, _MARK + self.mark] if self.mark else words)


@functools.lru_cache(maxsize=256)
def parse_hints(text: str) -> Hints:
    hints = Hints()
    for word in text.split():
        if word.startswith(_MARK):
            hints = hints._replace(mark=word.removeprefix(_MARK))
        elif word in _FLAGS:
            hints = hints._replace(**{word: True})  # type: ignore[arg-type]
        else:
            raise ValueError(
                f"flex_attention: hints has the unknown word {word!r}. "
                "Upgrade torch_npu_ext, or export the program again."
            )
    return hints
