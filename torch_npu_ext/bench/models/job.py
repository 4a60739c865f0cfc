"""What the command asks of a model's process, and what it gets back."""

import dataclasses
from pathlib import Path
from typing import Literal

PASSED = "pass_accuracy"
MEASURED = "measured"


class BadRequest(ValueError):
    """A mistake in the flags, or in a file that they name."""


@dataclasses.dataclass(frozen=True)
class Settings:
    accuracy: bool = True
    training: bool = False
    precision: str | None = None  # the name of a dtype, or "amp"
    device: str = "cpu"
    simulated: bool = False
    backend: str = "inductor"
    mfusion: bool = False
    aclgraph_mode: str | None = "reduce-overhead"
    dynamic: Literal["all", "batch"] | None = None
    cold_start: bool = False
    attention: str = "npu_ext"
    batch_size: int | None = None
    iterations: int = 50
    repeat: int = 30
    cosine: bool = False
    profiler_level: int | None = None
    profile_folder: Path = Path("profile")
    tweak_files: tuple[Path, ...] = ()

    @property
    def uses_npu_inductor(self) -> bool:
        return self.device == "npu" and self.backend == "inductor"

    @property
    def device_label(self) -> str:
        return "npu-sim" if self.simulated else self.device


@dataclasses.dataclass(frozen=True)
class Source:
    """Where a model comes from. `name` is what results, tables and tweaks call it."""

    kind: Literal["built_in", "pretrained", "file"]
    name: str
    location: str = ""
    model_type: str | None = None  # transformers' name for the architecture


@dataclasses.dataclass(frozen=True)
class Job:
    source: Source
    settings: Settings
    npu_backend: str | None = None  # never "default"; None where no backend of the vendor's runs


@dataclasses.dataclass
class Outcome:
    """Filled in as a job goes on, so that it is true at whatever point the job fails."""

    name: str
    status: str = "infra_error"
    reason: str = ""
    batch_size: int = 0
    backend: str = ""  # what really ran
    figures: dict[str, float] = dataclasses.field(default_factory=dict)  # by CSV column

    @property
    def succeeded(self) -> bool:
        return self.status in (PASSED, MEASURED)
