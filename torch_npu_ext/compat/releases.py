"""The releases of torch, torch_npu, transformers and CANN that we know. This imports no torch."""

from importlib import metadata

from packaging.version import Version

Series = tuple[int, int]  # 2.10.0 and 2.10.0.post4 are both of the series (2, 10).

OLDEST_TORCH: Series = (2, 10)
NEWEST_TORCH: Series = (2, 14)
OLDEST_TRANSFORMERS: Series = (5, 5)
NEWEST_TRANSFORMERS_MAJOR = 5

# From Huawei's table, COMPATIBILITY.md in the Ascend/pytorch repository.
_TORCH_NPU_BY_CANN: dict[Series, tuple[str, ...]] = {
    (9, 0): ("2.10.0",),
    (9, 1): ("2.10.0.post4", "2.10.0.post6", "2.11.0", "2.11.0.post2", "2.12.0", "2.12.0.post2"),
    (9, 2): ("2.10.0.post7", "2.11.0.post3", "2.12.0.post3", "2.13.0", "2.14.0"),
}


def series_of(version: str) -> Series:
    parsed = Version(version)
    return parsed.major, parsed.minor


def spelled(series: Series) -> str:
    return "{}.{}".format(*series)


def installed(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def cann_paired_with(torch_npu: str) -> Series | None:
    public = Version(torch_npu).public
    return next((cann for cann, paired in _TORCH_NPU_BY_CANN.items() if public in paired), None)


def install_command_for_torch_npu(torch: str) -> str:
    """Without --no-deps pip may replace torch, since each of these wheels pins one build of it."""
    series = series_of(torch)
    if series > NEWEST_TORCH:  # Huawei may have published none for it.
        newest = spelled(NEWEST_TORCH)
        return f"pip install 'torch=={newest}.0' && pip install --no-deps 'torch_npu=={newest}.*'"
    return f"pip install --no-deps 'torch_npu=={spelled(series)}.*'"


def mismatch_of(torch: str, torch_npu: str) -> str | None:
    """Says so, with the way out, if this torch_npu was built for another torch."""
    if series_of(torch) == series_of(torch_npu):
        return None
    return (
        f"torch_npu {torch_npu} is built for torch {spelled(series_of(torch_npu))}, but torch "
        f"{torch} is installed. Run: {install_command_for_torch_npu(torch)}"
    )


def torch_npu_mismatch() -> str | None:
    torch, torch_npu = installed("torch"), installed("torch_npu")
    return mismatch_of(torch, torch_npu) if torch and torch_npu else None


def transformers_too_old(version: str) -> str | None:
    if series_of(version) >= OLDEST_TRANSFORMERS:
        return None
    oldest = spelled(OLDEST_TRANSFORMERS)
    return (
        f"transformers {version} is older than {oldest}. Run: pip install 'transformers>={oldest}'"
    )


def transformers_untested(version: str) -> str | None:
    if Version(version).major <= NEWEST_TRANSFORMERS_MAJOR:
        return None
    return f"transformers {version} is newer than the tested {NEWEST_TRANSFORMERS_MAJOR}.x"
