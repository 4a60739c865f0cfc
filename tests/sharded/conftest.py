import pytest
from sharded_ranks import Ranks


@pytest.fixture(scope="package")
def servers():
    """Four ranks for each device. They start at their first use."""
    by_device = {device: Ranks(4, device) for device in ("cpu", "npu")}
    yield by_device
    for ranks in by_device.values():
        ranks.stop()


@pytest.fixture
def ranks(servers, request):
    """Those for the test's mode, or else for the NPU if it is marked so."""
    return servers["npu" if request.node.get_closest_marker("npu") else "cpu"]
