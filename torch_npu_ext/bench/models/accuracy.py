"""Judges a compiled model against eager runs and a float64 reference."""

import contextlib
import statistics
import time
from collections.abc import Iterator

import torch
from torch import Tensor

from torch_npu_ext.bench.models import profiling, stages
from torch_npu_ext.bench.models.compiling import compiled, record_compilation
from torch_npu_ext.bench.models.job import PASSED, Job, Outcome
from torch_npu_ext.bench.models.results import file_name_for
from torch_npu_ext.bench.models.stages import Stage
from torch_npu_ext.bench.models.stepping import Stepper, named_tensors
from torch_npu_ext.bench.models.tweaks import Run
from torch_npu_ext.bench.models.workload import Workload
from torch_npu_ext.compat.compilers import same

SEED = 1337
Results = dict[str, Tensor]


def check_accuracy(job: Job, run: Run, workload: Workload, outcome: Outcome) -> None:
    settings = job.settings
    equal_nan = settings.precision != "float32"

    def fresh() -> Stepper:
        return Stepper(workload, settings, run.learning_rate)

    with _deterministic():
        reference = _reference(job, run, workload)
        with Stage(outcome, stages.FIRST_EAGER):
            eager = _take_steps(job, fresh(), "eager")
        with Stage(outcome, stages.SECOND_EAGER):
            again = _take_steps(job, fresh())
        if difference := _difference(eager, again, None, 0, False, equal_nan):
            outcome.status, outcome.reason = "eager_two_runs_differ", difference
            return
        del again
        with Stage(outcome, stages.COMPILED):
            torch.compiler.reset()
            stepper = fresh()
            stepper.forward = compiled(stepper.model, settings, run)
            actual = _take_steps(job, stepper, "compile")
            record_compilation(job, run, outcome)

    tolerance = workload.tolerance if run.tolerance is None else run.tolerance
    cosine = settings.cosine or reference is None
    outcome.reason = _difference(eager, actual, reference, tolerance, cosine, equal_nan)
    outcome.status = "fail_accuracy" if outcome.reason else PASSED


@contextlib.contextmanager
def _deterministic() -> Iterator[None]:
    enabled = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    # An op with no deterministic form may still run: the second eager run shows if it matters.
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(enabled, warn_only=warn_only)


def _reference(job: Job, run: Run, workload: Workload) -> Results | None:
    try:
        stepper = Stepper(workload, job.settings, run.learning_rate, reference=True)
        results = _take_steps(job, stepper)
    except (RuntimeError, TypeError, ValueError, AssertionError, MemoryError) as error:
        problem = f"failed ({type(error).__name__}: {str(error).strip().partition(chr(10))[0]})"
    else:
        unused = torch.Generator().manual_seed(SEED).get_state()
        if job.settings.device == "cpu" or torch.equal(torch.get_rng_state(), unused):
            return results
        # Eager's error against it would be so large that any compiled result passed.
        problem = "drew random numbers, which differ from the NPU's"
    print(f"Judging by cosine similarity, because the float64 run {problem}.")
    return None


def _take_steps(job: Job, stepper: Stepper, label: str | None = None) -> Results:
    """Takes exactly n steps. A run with a label is timed, and on request profiled."""
    settings = job.settings
    timed = label is not None and not settings.simulated
    times_ms = []
    torch.manual_seed(SEED)
    with contextlib.ExitStack() as stack:
        profiler = None
        for index in range(settings.iterations):
            level = settings.profiler_level
            if label and level is not None and index == profiling.UNPROFILED_STEPS:
                folder = settings.profile_folder / file_name_for(job.source.name) / label
                profiler = stack.enter_context(profiling.profiler(settings, level, folder))
            start = time.perf_counter()
            prediction, loss = stepper.step()
            stepper.wait()
            times_ms.append(1000 * (time.perf_counter() - start))
            if timed:
                print(f"[{label}] step {index + 1}: {times_ms[-1]:.3f} ms")
            if profiler is not None:
                profiler.step()
    if timed:
        print(f"[{label}] avg step time: {steady_mean(times_ms):.3f} ms")
    return _results(stepper, prediction, loss)


def steady_mean(times: list[float]) -> float:
    """The mean of the steps from 30% to 80% of the run."""
    first = len(times) * 3 // 10
    return statistics.fmean(times[first : max(first + 1, len(times) * 8 // 10)])


def _results(stepper: Stepper, prediction: object, loss: Tensor | None) -> Results:
    results = dict(named_tensors("prediction", prediction))
    if not results:
        raise TypeError(
            f"the model returned a {type(prediction).__name__} with nothing to compare. "
            "Return tensors, alone or in tuples, lists, dicts and dataclasses."
        )
    if loss is not None:
        results["loss"] = loss
        parameters = dict(stepper.model.named_parameters())
        inputs = {f"input {index}": tensor for index, tensor in enumerate(stepper.inputs)}
        for name, leaf in (parameters | inputs).items():
            if leaf.requires_grad:
                # A backend may give zeros where eager gives no gradient at all.
                gradient = torch.zeros_like(leaf) if leaf.grad is None else leaf.grad
                results[f"gradient of {name}"] = gradient
        results |= {f"parameter {name}": value for name, value in parameters.items()}
        results |= {f"buffer {name}": value for name, value in stepper.model.named_buffers()}
    return {name: tensor.detach().to("cpu", copy=True) for name, tensor in results.items()}


def _difference(
    eager: Results,
    actual: Results,
    reference: Results | None,
    tolerance: float,
    cosine: bool,
    equal_nan: bool,
) -> str:
    """Names the first result that is wrong. Empty if none is."""
    if unmatched := eager.keys() ^ actual.keys():
        return f"only one of the runs gave {min(unmatched)}"
    for name, expected in eager.items():
        found = actual[name]
        # `same` would broadcast shapes, and in its cosine test it takes any NaNs as equal.
        if (found.shape, found.dtype) != (expected.shape, expected.dtype):
            forms = [f"{tensor.dtype} {list(tensor.shape)}" for tensor in (found, expected)]
            return f"{name} is {forms[0]}, but {forms[1]} in the first eager run"
        if not equal_nan and found.isnan().any():
            return f"{name} has NaN, which --float32 does not allow"
        # With no reference, `same` measures errors from eager, whose own is then 0.
        exact = (reference or eager).get(name, expected)
        if expected.is_floating_point():
            expected, found, exact = _without_shared_infinities(expected, found, exact)
        options = {"tol": tolerance, "equal_nan": equal_nan, "log_error": lambda *_: None}
        if not same(expected, found, exact, cosine, **options):
            largest = float(
                (found.to(torch.complex128) - expected.to(torch.complex128)).abs().max()
            )
            return f"{name} differs from the first eager run by up to {largest:.3g}"
    return ""


def _without_shared_infinities(
    expected: Tensor, found: Tensor, exact: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """One NaN or infinity makes both RMSEs NaN, and `same` then accepts all the other elements."""
    shared = (expected.isnan() & found.isnan()) | (expected.isinf() & (expected == found))
    exact = exact.where(exact.isfinite(), expected)
    return (
        expected.masked_fill(shared, 0),
        found.masked_fill(shared, 0),
        exact.masked_fill(shared, 0),
    )
