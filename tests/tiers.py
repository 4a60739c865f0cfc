"""The two tiers of tests. A test that is marked with a cause of slowness is in the slow tier.

Nobody keeps a list: `in_modes` marks the compiled modes, and a test that shows a cause which it is
not marked with fails. `quick` brings a marked test back into the quick tier, so that each feature,
guard and mode is tried there at least once.

CI has 50 minutes. It leaves out the slow tests that are marked `long`; `make test-slow` does not.
"""

import sys

import pytest

CAUSES = {
    "compiles": "runs torch.compile, or builds kernels by the dozen",
    "processes": "starts a new Python, which takes seconds to import torch",
    "large": "computes matrices of full size on the simulator",
    "other_compilers": "needs a compiler, sanitizer or emulator beside the default compiler",
}
_shown = set()


def note(cause):
    """Called by the helpers that give a test this cause."""
    _shown.add(cause)


def pytest_configure(config):
    marks = {
        **CAUSES,
        "quick": "stays in the quick tier in spite of its causes",
        "slow": "is set on every other test that has a cause",
        "long": "is left out of CI if it is slow",
        "long_with(*words)": "makes those cases `long` whose id has one of the words",
    }
    for name, meaning in marks.items():
        config.addinivalue_line("markers", f"{name}: {meaning}")


@pytest.hookimpl(tryfirst=True)  # -m must see the new mark.
def pytest_collection_modifyitems(items):
    for item in items:
        if any(map(item.get_closest_marker, CAUSES)) and not item.get_closest_marker("quick"):
            item.add_marker("slow")
        words = [word for mark in item.iter_markers("long_with") for word in mark.args]
        if any(word in item.name.partition("[")[2] for word in words):
            item.add_marker("long")


def _frames_compiled():
    return getattr(sys.modules.get("torch._dynamo.convert_frame"), "FRAME_COUNTER", 0)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    _shown.clear()
    frames = _frames_compiled()
    result = yield
    if _frames_compiled() > frames:
        note("compiles")
    for cause in sorted(_shown):
        if not item.get_closest_marker(cause):
            pytest.fail(f"This test {CAUSES[cause]}. Add @pytest.mark.{cause}.", pytrace=False)
    return result
