"""Named changes that hold while one model runs."""

import contextlib
import dataclasses
import inspect
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from torch_npu_ext.bench.models.job import BadRequest, Source
from torch_npu_ext.bench.models.user_files import import_file

# What a tweak may touch, and why triton_experimental then has to do without it.
_SKIPPED_FOR = {
    "ascend_npu_ir": "ignores the ascend_npu_ir settings",
    "decompositions": "depends on Inductor's own decomposition table",
}


@dataclasses.dataclass(slots=True)  # so that assigning to a misspelt field raises
class Run:
    """What a tweak is given. It may change the fields that have defaults."""

    model: str
    device: str
    backend: str
    npu_backend: str | None
    training: bool
    aclgraph: bool = True
    learning_rate: float = 0.01
    tolerance: float | None = None
    torchair_decompositions: dict[Any, Callable[..., Any]] = dataclasses.field(default_factory=dict)


TweakFunction = Callable[[Run], Iterator[None]]


@dataclasses.dataclass(frozen=True)
class Tweak:
    function: TweakFunction
    models: frozenset[str] | None
    backends: frozenset[str] | None
    touches: frozenset[str]

    @property
    def name(self) -> str:
        return self.function.__name__

    def is_for(self, source: Source, run: Run) -> bool:
        model_names, backend_names = (
            {source.name, source.model_type},
            {run.backend, run.npu_backend},
        )
        return (self.models is None or bool(self.models & model_names)) and (
            self.backends is None or bool(self.backends & backend_names)
        )


def tweak(
    *,
    models: Iterable[str] | None = None,
    backends: Iterable[str] | None = None,
    touches: Iterable[str] = (),
) -> Callable[[TweakFunction], Tweak]:
    """Makes a tweak of a generator function that takes the run, changes things and yields once."""
    touched = _names(touches)
    if unknown := touched - set(_SKIPPED_FOR):
        raise ValueError(f"tweak: touches has {sorted(unknown)}. Pick from {list(_SKIPPED_FOR)}.")

    def decorate(function: TweakFunction) -> Tweak:
        if not inspect.isgeneratorfunction(function):
            raise TypeError(
                f"tweak: {function.__name__} has no yield. Yield once, where the model should run."
            )
        for_models = None if models is None else _names(models)
        return Tweak(function, for_models, None if backends is None else _names(backends), touched)

    return decorate


def _names(names: Iterable[str]) -> frozenset[str]:
    return frozenset([names] if isinstance(names, str) else names)


def tweaks_in(file: Path) -> list[Tweak]:
    found = [value for value in vars(import_file(file)).values() if isinstance(value, Tweak)]
    if not found:
        raise BadRequest(f"--tweaks {file} defines no tweak. Decorate a function with @tweak().")
    return found


@contextlib.contextmanager
def applied(tweaks: Iterable[Tweak], source: Source, run: Run) -> Iterator[None]:
    """Applies those that are for this run, in order, and undoes them in reverse."""
    with contextlib.ExitStack() as undo:
        for each in dict.fromkeys(tweaks):
            if not each.is_for(source, run):
                continue
            if each.touches and run.npu_backend == "triton_experimental":
                reasons = " and ".join(_SKIPPED_FOR[name] for name in sorted(each.touches))
                print(f"Skipping tweak {each.name}: triton_experimental {reasons}.")
                continue
            print(f"Applying tweak {each.name}")
            context = contextlib.contextmanager(each.function)(run)
            context.__enter__()
            # The model's exception stays out of the tweak, so the code after its yield always
            # runs, and it cannot swallow a failure.
            undo.callback(context.__exit__, None, None, None)
        yield
