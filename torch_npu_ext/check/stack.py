"""Whether the installed torch, torch_npu, CANN and transformers fit together."""

import re
import sys
from typing import NamedTuple

import torch
from packaging.version import Version

from torch_npu_ext.compat import releases
from torch_npu_ext.compat.releases import NEWEST_TORCH, OLDEST_TORCH, series_of, spelled
from torch_npu_ext.compat.torch_import import torch_npu_lacks_cann
from torch_npu_ext.compat.torch_npu import cann_release
from torch_npu_ext.sim import start

_CUDA_BUILD = "untested: this torch is a CUDA build, and torch_npu is made for the CPU build"


class Stack(NamedTuple):
    """The releases. None stands for one that is not installed, and "" for an unknown CANN."""

    torch: str
    torch_npu: str | None
    cann: str | None
    transformers: str | None
    is_simulated: bool = False

    @classmethod
    def of_this_process(cls) -> "Stack":
        """Only an imported torch_npu can tell CANN's release."""
        torch_npu = releases.installed("torch_npu")
        if "torch_npu" in sys.modules:
            cann: str | None = cann_release()
        else:
            cann = None if torch_npu is None or torch_npu_lacks_cann() else ""
        return cls(
            torch=str(torch.__version__),
            torch_npu=torch_npu,
            cann=cann,
            transformers=releases.installed("transformers"),
            is_simulated=start.is_enabled(),
        )

    def cann_in_words(self) -> str:
        if self.cann is None:
            return "not found" if self.torch_npu else "not looked for, without torch_npu"
        if self.is_simulated:
            return f"{self.cann}, simulated"
        return self.cann or "found, but its release is unknown"

    def verdicts(self) -> list[str]:
        """Each begins with `fits`, `DOES NOT FIT` or `untested`."""
        found = [self._of_torch(), *self._of_torch_npu(), self._of_transformers()]
        return [verdict for verdict in found if verdict]

    def _of_torch(self) -> str:
        tested = f"{spelled(OLDEST_TORCH)} to {spelled(NEWEST_TORCH)}"
        if series_of(self.torch) > NEWEST_TORCH:
            return f"untested: torch {self.torch} is newer than {tested}"
        return f"fits: torch {self.torch} is within {tested}"

    def _of_torch_npu(self) -> list[str | None]:
        if self.torch_npu is None:
            return []
        if (mismatch := releases.mismatch_of(self.torch, self.torch_npu)) is not None:
            return [f"DOES NOT FIT: {mismatch}"]
        built_for = Version(self.torch_npu).base_version
        verdict = "fits" if built_for == Version(self.torch).base_version else "untested"
        return [
            f"{verdict}: torch_npu {self.torch_npu} is built for torch {built_for}",
            None if self.is_simulated else self._of_cann(self.torch_npu),
            _CUDA_BUILD if "+cu" in self.torch and self.cann and not self.is_simulated else None,
        ]

    def _of_cann(self, torch_npu: str) -> str:
        if (paired := releases.cann_paired_with(torch_npu)) is None:
            return f"untested: we do not know which CANN Huawei pairs with torch_npu {torch_npu}"
        pairing = f"Huawei pairs torch_npu {torch_npu} with CANN {spelled(paired)}"
        if self.cann is None:
            return f"DOES NOT FIT: {pairing}, and none is found. To use an NPU, source set_env.sh."
        # CANN's names, such as 8.3.RC1.alpha003, are not Python's versions.
        if (numbers := re.match(r"(\d+)\.(\d+)", self.cann)) is None:
            return f"untested: {pairing}, and the release of this one is unknown"
        if tuple(map(int, numbers.groups())) == paired:
            return f"fits: {pairing}"
        return f"DOES NOT FIT: {pairing}, not {self.cann}"

    def _of_transformers(self) -> str | None:
        if self.transformers is None:
            return None
        if (refusal := releases.transformers_too_old(self.transformers)) is not None:
            return f"DOES NOT FIT: {refusal}"
        if (doubt := releases.transformers_untested(self.transformers)) is not None:
            return f"untested: {doubt}"
        return f"fits: transformers {self.transformers}"
