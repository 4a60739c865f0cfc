"""What a caller knows about a call, and a kernel cannot see from its other arguments."""

import functools
import re
from typing import Literal, NamedTuple

from torch_npu_ext.mods.bands import Band

_FLAGS = (
    "in_graph",
    "replayed",
    "learned",
    "ignores_row_max",
    "no_lse_grad",
    "no_query_grad",
    "no_key_grad",
    "no_value_grad",
)
_MARK = "mark="
_BAND_CODE = re.compile(r"([0-9]{1,19}),([0-9]{1,19}),([0-9]{1,19})")
# This is added to each bound, so that it can travel as a tensor's size and 0 can stand for none.
_BOUND_OFFSET = 2**31

ALL_PARTIAL: Literal["partial"] = "partial"
# How a mask's block lists were made: from a band, or with every block left to the mask mod.
Mark = Band | Literal["partial"] | None


class Hints(NamedTuple):
    """Travels as the words of the ops' `hints` string. docs/format.md gives their meanings."""

    in_graph: bool = False
    replayed: bool = False
    learned: bool = False
    ignores_row_max: bool = False
    no_lse_grad: bool = False
    no_query_grad: bool = False
    no_key_grad: bool = False
    no_value_grad: bool = False
    mark: Mark = None

    def __str__(self) -> str:
        words = [flag for flag in _FLAGS if getattr(self, flag)]
        if isinstance(self.mark, Band):
            words.append(_MARK + ",".join(map(str, band_code(self.mark))))
        elif self.mark:
            words.append(_MARK + self.mark)
        return " ".join(words)


def band_code(band: Band | None) -> tuple[int, ...]:
    """Three natural numbers that stand for the band, or () if there are none such."""
    if band is None or any(bound is not None and bound <= -_BOUND_OFFSET for bound in band):
        return ()
    code = tuple(0 if bound is None else bound + _BOUND_OFFSET for bound in band)
    return code if max(code) < 2**63 else ()


@functools.lru_cache(maxsize=256)
def parse_mark(text: str) -> Mark:
    if text == ALL_PARTIAL:
        return ALL_PARTIAL
    if match := _BAND_CODE.fullmatch(text):
        band = Band(*(int(code) - _BOUND_OFFSET if int(code) else None for code in match.groups()))
        if band_code(band):
            return band
    raise _unreadable(f"the mark {text!r}, which is neither {ALL_PARTIAL!r} nor a band's code")


@functools.lru_cache(maxsize=256)
def parse_hints(text: str) -> Hints:
    hints = Hints()
    for word in text.split():
        if word in _FLAGS:
            hints = hints._replace(**{word: True})  # type: ignore[arg-type]
        elif not word.startswith(_MARK):
            raise _unreadable(f"the unknown word {word!r}")
        elif hints.mark is None:
            hints = hints._replace(mark=parse_mark(word.removeprefix(_MARK)))
        else:
            raise _unreadable("more than one mark")
    return hints


def _unreadable(what: str) -> ValueError:
    return ValueError(
        f"flex_attention: hints has {what}. Upgrade torch_npu_ext, or export the program again."
    )
