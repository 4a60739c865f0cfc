"""The user's name for each part of CANN that is not simulated."""

import re

# A pattern for CANN's functions, and what a user was doing when one of them is called.
_FEATURES = {
    r"aclmdl.*Dump|aclop.*Dump.*": "dumping the data of operators",
    r"aclprof.*|Msprof.*": "the NPU's profiler. Profile the CPU alone, or use sim.counters()",
    r"aclrtIpc.*|aclrt.*(ShareableHandle|Tgid)": "sharing npu tensors or events between processes",
    r"acltdt.*": "printing from the device",
    r"rt[A-Z].*|aclrt(Binary|GetFunction).*": "loading a compiled kernel",
    r"aclrt.*(Report|Callback|HostFunc)": "host callbacks on a stream",
    r"aclrtGetDeviceUtilizationRate": "the utilisation of a device",
    r"aclrtHostRegister.*": "host memory that the device maps, such as swapped memory",
    r"HcclCommInitAll": "nn.DataParallel. Use DistributedDataParallel",
    r"_ZNK?2ge.*": "GE outside torchair's compiled graphs, such as the export of an AIR model",
}
# torch_npu looks these up when it needs them, and would only say that they are not found.
LOOKED_UP = frozenset(
    {
        *("aclprofInit", "aclprofCreateConfig", "aclprofStart", "aclrtGetDeviceUtilizationRate"),
        *("aclrtIpcMemGetExportKey", "aclrtLaunchCallback", "aclrtSubscribeReport"),
        *("aclrtHostRegister", "HcclCommInitAll"),
    }
)
ADD_IT = "You can add it with torch_npu_ext.sim.register_op."


def feature_of(symbol: str) -> str:
    found = (feature for pattern, feature in _FEATURES.items() if re.fullmatch(pattern, symbol))
    return next(found, f"the CANN function {symbol}")
