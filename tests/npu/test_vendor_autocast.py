"""Pins the autocast table and state API of the installed torch_npu, which our ops follow."""

import contextlib
import itertools
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves

HALF, BFLOAT, SINGLE, DOUBLE = torch.float16, torch.bfloat16, torch.float32, torch.float64
ELIGIBLE = [HALF, BFLOAT, SINGLE]
every_dtype = pytest.mark.parametrize("active", ELIGIBLE, ids=str)
pytestmark = pytest.mark.filterwarnings("ignore:(?s).*Overriding a previously registered kernel")

LOWER_PRECISION = """
    _convolution _convolution.deprecated conv1d conv2d conv3d conv_tbc conv_transpose1d
    conv_transpose2d.input conv_transpose3d.input convolution cudnn_convolution
    cudnn_convolution_transpose prelu addmm addmv addr matmul einsum mm mv linear addbmm baddbmm bmm
    chain_matmul linalg_multi_dot _thnn_fused_lstm_cell _thnn_fused_gru_cell lstm_cell gru_cell
    rnn_tanh_cell rnn_relu_cell _scaled_dot_product_flash_attention scaled_dot_product_attention"""
FLOAT32 = """
    acos asin cosh erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt sinh tan pow.Tensor_Scalar
    pow.Tensor_Tensor pow.Scalar softplus layer_norm native_layer_norm group_norm frobenius_norm.dim
    nuclear_norm nuclear_norm.dim cosine_similarity poisson_nll_loss cosine_embedding_loss nll_loss
    nll_loss2d hinge_embedding_loss kl_div l1_loss smooth_l1_loss huber_loss mse_loss
    margin_ranking_loss multilabel_margin_loss soft_margin_loss triplet_margin_loss
    multi_margin_loss binary_cross_entropy_with_logits dist pdist cdist renorm logsumexp"""
DEFAULT_DTYPE = """
    prod prod.dim_int softmax.int log_softmax.int cumprod cumsum linalg_vector_norm
    linalg_matrix_norm linalg_matrix_norm.str_ord sum sum.dim_IntList"""
APPENDED_DTYPE = "norm.Scalar norm.ScalarOpt_dim"
PROMOTE = "addcdiv addcmul atan2 bilinear cross dot grid_sampler index_put tensordot scatter_add"
BANNED = "binary_cross_entropy"
# CUDA casts the first three. In-place and out= forms are never cast.
UNLISTED = "rms_norm linalg_vecdot vdot add.Tensor addmm_ mm.out exp_"


class Reached(Exception):
    """Ends a call once autocast has handed it on, so that no kernel needs valid arguments."""


def record(*args, **kwargs):
    leaves = tree_leaves((args, kwargs))
    raise Reached(
        {leaf.dtype for leaf in leaves if torch.is_tensor(leaf)},
        next((leaf for leaf in leaves if isinstance(leaf, torch.dtype)), None),
    )


def op_named(name):
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet), overload or "default")


@contextlib.contextmanager
def intercepted(names, active):
    """Puts `record` at Tracer, the dispatch key after autocast.

    A Python kernel cannot be taken back from a key that already had one, as Autograd may.
    """
    with torch.library._scoped_library("aten", "IMPL") as library:
        for name in names.split():
            library.impl(name, record, "Tracer", allow_override=True)
        tracer = torch._C._IncludeDispatchKeyGuard(torch._C._dispatch_key_parse("Tracer"))
        with torch.autocast("npu", dtype=active), tracer:
            yield


def handed_on(name, npu, first, others=None, **options):
    """The dtypes of the tensors, and the `dtype` argument, with which autocast calls the op."""
    dtypes = itertools.chain([first], itertools.repeat(others or first))

    def value(kind):
        if kind == "List[Optional[Tensor]]":  # indices
            return []
        if kind.startswith("List["):
            return [value(kind[5:-1])]
        if "Tensor" in kind:
            return torch.empty(2, dtype=next(dtypes), device=npu)
        return {"bool": False, "float": 1.0, "str": "fro"}.get(kind, 1)

    op = op_named(name)
    arguments = {
        a.name: value(str(a.type))
        for a in op._schema.arguments
        if "Tensor" in str(a.type) or not a.has_default_value()
    }
    with pytest.raises(Reached) as reached:
        op(**arguments, **options)
    return reached.value.args


@pytest.fixture(autouse=True)
def _state_restored(npu):
    enabled, dtype = torch.is_autocast_enabled("npu"), torch.get_autocast_dtype("npu")
    yield
    torch.set_autocast_enabled("npu", enabled)
    torch.set_autocast_dtype("npu", dtype)


def test_the_table_holds_exactly_these_ops():
    registered = torch._C._dispatch_get_registrations_for_dispatch_key("AutocastPrivateUse1")
    # Older releases also list the overloads for named dimensions, which torch has since dropped.
    vendors = {
        name for name in registered if not re.search(r"^npu_ext::|\.(.*imname|names_)", name)
    }
    listed = " ".join([LOWER_PRECISION, FLOAT32, DEFAULT_DTYPE, APPENDED_DTYPE, PROMOTE, BANNED])
    assert vendors == {f"aten::{name}" for name in listed.split()}


@every_dtype
def test_lower_precision_ops_take_the_active_dtype(npu, active):
    with intercepted(LOWER_PRECISION, active):
        for name, given in itertools.product(LOWER_PRECISION.split(), ELIGIBLE):
            assert handed_on(name, npu, given) == ({active}, None), (name, given)


@every_dtype
def test_float32_ops_take_float32(npu, active):
    with intercepted(FLOAT32, active):
        for name, given in itertools.product(FLOAT32.split(), ELIGIBLE):
            assert handed_on(name, npu, given) == ({SINGLE}, None), (name, given)


@every_dtype
def test_an_omitted_dtype_becomes_float32_and_a_given_one_stays(npu, active):
    with intercepted(DEFAULT_DTYPE, active):
        for name, given in itertools.product(DEFAULT_DTYPE.split(), ELIGIBLE):
            assert handed_on(name, npu, given) == ({given}, SINGLE), (name, given)
            assert handed_on(name, npu, given, dtype=HALF) == ({given}, HALF), (name, given)


@every_dtype
def test_norm_calls_its_overload_with_a_dtype(npu, active):
    with intercepted("norm.ScalarOpt_dtype norm.ScalarOpt_dim_dtype", active):
        for name, given in itertools.product(APPENDED_DTYPE.split(), [*ELIGIBLE, DOUBLE]):
            appended = DOUBLE if given == DOUBLE else SINGLE
            assert handed_on(name, npu, given) == ({given}, appended), (name, given)


@every_dtype
def test_promoting_ops_take_the_widest_dtype(npu, active):
    with intercepted(PROMOTE, active):
        for name, pair in itertools.product(PROMOTE.split(), itertools.product(ELIGIBLE, repeat=2)):
            before_float32 = itertools.takewhile(lambda dtype: dtype != SINGLE, (active, *pair))
            if {HALF, BFLOAT} <= set(before_float32):
                with pytest.raises(RuntimeError, match="Unexpected floating ScalarType"):
                    handed_on(name, npu, *pair)
            else:
                widest = SINGLE if SINGLE in (active, *pair) else active
                assert handed_on(name, npu, *pair)[0] == {widest}, (name, pair)


@every_dtype
def test_float64_integers_and_unlisted_ops_are_not_cast(npu, active):
    listed = " ".join([LOWER_PRECISION, FLOAT32, DEFAULT_DTYPE, PROMOTE])
    with intercepted(f"{listed} {UNLISTED}", active):
        for name, given in [
            *itertools.product(listed.split(), [DOUBLE, torch.int32]),
            *itertools.product(UNLISTED.split(), ELIGIBLE),
        ]:
            assert handed_on(name, npu, given) == ({given}, None), (name, given)


@every_dtype
def test_binary_cross_entropy_is_banned(npu, active):
    chances = torch.full((2,), 0.5, device=npu)
    with torch.autocast("npu", dtype=active), pytest.raises(RuntimeError, match="with_logits"):
        F.binary_cross_entropy(chances, chances)


@every_dtype
@pytest.mark.parametrize("given", ELIGIBLE, ids=str)
def test_a_real_product_follows_the_innermost_region(npu, active, given):
    matrix = torch.ones(8, 8, dtype=given, device=npu)
    with torch.autocast("npu", dtype=active):
        with torch.autocast("npu", enabled=False):
            assert (matrix @ matrix).dtype == given
        product = matrix @ matrix
        assert (matrix.cpu() @ matrix.cpu()).dtype == given
    assert product.dtype == active
    assert product.cpu().eq(8).all()


def state():
    ours = torch.npu.is_autocast_enabled(), torch.npu.get_autocast_dtype()
    assert ours == (torch.is_autocast_enabled("npu"), torch.get_autocast_dtype("npu"))
    return ours


def test_the_state_is_torchs_and_belongs_to_the_thread():
    assert state() == (False, HALF)
    torch.npu.set_autocast_enabled(True)
    torch.npu.set_autocast_dtype(BFLOAT)
    assert state() == (True, BFLOAT)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(state).result() == (False, HALF)


def test_the_setters_check_the_type_but_not_the_dtype():
    with pytest.raises(TypeError, match="bool"):
        torch.npu.set_autocast_enabled(1)
    with pytest.raises(TypeError, match="dtype"):
        torch.npu.set_autocast_dtype("float16")
    torch.npu.set_autocast_dtype(torch.int8)
    assert state() == (False, torch.int8)


def test_an_unsupported_dtype_warns_and_disables_autocast():
    assert torch.npu.get_amp_supported_dtype() == ELIGIBLE
    with pytest.warns(UserWarning, match="not supported"):
        region = torch.autocast("npu", dtype=DOUBLE)
    with region:
        assert not torch.npu.is_autocast_enabled()


def test_the_vendors_context_manager_is_torchs():
    with torch.npu.amp.autocast():
        assert state() == (True, HALF)
        with torch.npu.amp.autocast(dtype=SINGLE):
            assert state() == (True, SINGLE)
        assert state() == (True, HALF)
    assert state() == (False, HALF)
    for decorator in (torch.npu.amp.custom_fwd, torch.npu.amp.custom_bwd):
        with pytest.warns(FutureWarning, match="deprecated"):
            decorator(lambda ctx: None)
