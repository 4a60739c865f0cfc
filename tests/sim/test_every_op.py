"""Each op that is registered for the device does its work, or says that it is not simulated."""

import re

import pytest
import torch
from harness import IS_FIRST_TORCH_NPU
from torch.utils._pytree import tree_leaves, tree_map_only

from torch_npu_ext.sim import dispatch, plumbing, vendor

pytestmark = pytest.mark.simulator

# Internal CPU kernels trust their callers, and made-up arguments could crash them.
UNCHECKED = re.compile(r"aten::_(?!foreach)|backward|batch_norm")
SCALARS = {
    "bool": False, "float": 0.5, "number": 2, "str": "none", "Device": torch.device("cpu"),
    "ScalarType": torch.float32,
}  # fmt: skip
# A shape and a dtype for the tensors, and a value for the integers.
ATTEMPTS = [
    ((2, 2), torch.float32, 1), ((2, 2), torch.int64, 1), ((2, 2), torch.bool, 1),
    ((2,), torch.float32, 2), ((2, 2, 2), torch.float32, 1), ((2, 2, 2, 2), torch.float32, 1),
    ((2, 2, 2, 2, 2), torch.float32, 1),
]  # fmt: skip


def device_ops():
    defined = {f"{s.name}.{s.overload_name}".rstrip(".") for s in torch._C._jit_get_all_schemas()}
    for name in sorted(torch._C._dispatch_get_registrations_for_dispatch_key("PrivateUse1")):
        if name in defined and name.startswith(("aten::", "npu::")):
            namespace, packet, overload = re.split(r"::|\.", f"{name}.default")[:3]
            yield getattr(getattr(getattr(torch.ops, namespace), packet), overload)


def made_up(parameter, shape, dtype, integer):
    kind = str(parameter.real_type)
    if kind.startswith("Optional"):
        return torch.device("cpu") if "Device" in kind else None
    element = kind.removeprefix("List[").removesuffix("]")
    if "Tensor" not in element:
        value = SCALARS.get(element, 0 if parameter.name.startswith("dim") else integer)
    elif re.search("ind(ex|ices)", parameter.name):
        value = torch.zeros(shape, dtype=torch.int64)
    elif re.search("mask|condition", parameter.name):
        value = torch.rand(shape) > 0.5
    else:
        value = (torch.rand(shape) + (dtype != torch.float32)).to(dtype)
    return value if element == kind else [value] * (parameter.N or 1)


def arguments_for(op, *attempt):
    return {
        parameter.name: made_up(parameter, *attempt)
        for parameter in op._schema.arguments
        if not parameter.has_default_value() or "Device" in str(parameter.type)
    }


def moved(arguments, device):
    on_device = tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), arguments)
    return tree_map_only(torch.device, lambda _: device, on_device)


def runs_on_the_cpu(op):
    keys = ("CPU", "CompositeImplicitAutograd", "CompositeExplicitAutograd")
    keys += ("CompositeExplicitAutogradNonFunctional",)
    has_kernel = any(torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), k) for k in keys)
    return has_kernel and op.namespace == "aten" and "_to_sparse" not in op.name()


def test_no_kernel_of_the_vendors_is_left_but_the_listed_ones():
    left = {
        op._schema.name
        for op in device_ops()
        if re.search(r"^PrivateUse1: registered at \S*torch_npu/csrc", dump(op), re.MULTILINE)
    }
    # torch_npu 2.10.0 leaves that choice to torch.
    assert left | ({"aten::_fused_sdp_choice"} if IS_FIRST_TORCH_NPU else set()) == dispatch.KEPT


def dump(op):
    return torch._C._dispatch_dump(op.name())


def test_each_op_without_a_simulation_raises_and_names_itself(npu):
    simulated = {*plumbing.KERNELS, *vendor.KERNELS, "aten::_copy_from_and_resize"}
    refused = [
        op
        for op in device_ops()
        if not runs_on_the_cpu(op)
        and op.name() not in simulated
        and op._schema.name not in dispatch.KEPT
    ]
    assert len(refused) > (360 if IS_FIRST_TORCH_NPU else 380)
    device_key = torch._C.DispatchKeySet(torch._C.DispatchKey.PrivateUse1)
    for op in refused:
        with pytest.raises(NotImplementedError, match=f"operator {re.escape(op.name())}\\. You"):
            op.redispatch(device_key, **moved(arguments_for(op, *ATTEMPTS[0]), npu))


def outcome(op, arguments):
    """The results and the arguments afterwards, or None if the op refuses them."""
    try:
        return op(**arguments), [v for v in tree_leaves(arguments) if torch.is_tensor(v)]
    except (RuntimeError, IndexError, ValueError, TypeError):
        return None


@pytest.mark.filterwarnings("ignore")
def test_each_aten_op_does_what_it_does_on_the_cpu(npu):
    computed = 0
    for op in filter(runs_on_the_cpu, device_ops()):
        if op._schema.name in dispatch.KEPT or UNCHECKED.search(op.name()):
            continue
        for attempt in ATTEMPTS:
            arguments = arguments_for(op, *attempt)
            actual, expected = outcome(op, moved(arguments, npu)), outcome(op, arguments)
            assert (actual is None) == (expected is None), op
            if expected is not None:
                if torch.Tag.nondeterministic_seeded in op.tags:
                    # Memory that was never written is NaN.
                    actual, expected = tree_map_only(torch.Tensor, torch.isnan, (actual, expected))
                exactly = {"rtol": 0, "atol": 0, "equal_nan": True, "check_device": False}
                torch.testing.assert_close(actual, expected, **exactly, msg=op.name())
                computed += 1
                break
    assert computed > 750  # the others refuse every attempt, on both devices
