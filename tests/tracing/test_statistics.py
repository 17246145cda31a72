"""Statistics equal torch's own in float64, for every dtype and layout, and never raise."""

import math
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tensorscope as ts
from tensorscope.torch_compat.internals import next_autograd_number
from tensorscope.tracing import statistics
from tensorscope.tracing.dataflow import describe
from tensorscope.tracing.meter import Meter
from tests.tracing.test_dataflow import WRITES
from tests.zoo import STATISTICS, Lambda, check_statistics, noted, ops, same

pytestmark = pytest.mark.filterwarnings("ignore:.*(prototype|beta|deprecated|experimental|Sparse)")
nan, inf = math.nan, math.inf


def row_of(tensor):
    trace = ts.trace(lambda x: x.detach(), tensor)
    assert ops(trace) == ["detach"]
    return trace.steps.iloc[0]


DTYPES = "float64 float32 float16 bfloat16 int64 int32 int16 int8 uint8 uint16 uint32 uint64 bool"
DTYPES += " complex32 complex64 complex128 float8_e4m3fn float8_e5m2 float8_e4m3fnuz"


@pytest.mark.parametrize("size", [5, 1000])
@pytest.mark.parametrize("dtype", DTYPES.split())
def test_every_dtype(dtype, size):
    x = (torch.rand(size) * 100).mul(torch.arange(size) % 3 > 0).to(getattr(torch, dtype))
    row = row_of(x)
    assert (row["dtype"], row["shape"]) == (dtype, (size,))
    check_statistics(row, x)


def spoiled(size):
    x = torch.randn(size)
    x[1::7], x[2::11], x[3::13] = nan, inf, -inf
    return x


AWKWARD = {
    "plain": lambda n: torch.randn(n),
    "non-finite": spoiled,
    "NaN last": lambda n: torch.cat([torch.ones(n), torch.tensor([nan])]),
    "all NaN": lambda n: torch.full((n,), nan),
    "all inf": lambda n: torch.full((n,), -inf),
    "one finite": lambda n: torch.tensor([2.0] + [inf] * n),
    "constant": lambda n: torch.full((n,), 0.1).double(),
    "large mean": lambda n: 1e4 + torch.randn(n) * 1e-2,
    "large mean in float64": lambda n: 1e9 + torch.randn(n).double() * 1e-3,
    "near overflow": lambda n: torch.rand(n) * 3e38,
    "mask": lambda n: torch.zeros(n).masked_fill(torch.arange(n) % 2 > 0, torch.finfo().min),
    "near underflow": lambda n: torch.randn(n) * 1e-30,
    "half near overflow": lambda n: (torch.rand(n) * 6e4).half(),
    "large integers": lambda n: torch.randint(2**40, 2**40 + 1000, (n,)),
    "complex": lambda n: torch.complex(spoiled(n), torch.randn(n)),
    "conjugate": lambda n: torch.randn(n, dtype=torch.complex64).conj(),
    "negative view": lambda n: torch.randn(n, dtype=torch.complex64).conj().imag,
    "transposed": lambda n: torch.randn(n, 3).T,
    "strided": lambda n: spoiled(3 * n)[1::3],
    "expanded": lambda n: spoiled(n)[None, :, None].expand(3, n, 2),
    "expanded scalar": lambda n: torch.tensor(2.0).expand(n),
    "overlapping": lambda n: torch.randn(n).unfold(0, 3, 1),
    "channels last": lambda n: torch.randn(2, 3, n, 2).to(memory_format=torch.channels_last),
    "scalar": lambda n: torch.tensor(3.0),
    "empty": lambda n: torch.ones(n, 0),
}


@pytest.mark.parametrize(
    ("size", "chunk"), [(20, 1 << 20), (1000, 300), (32_000, 1 << 20), (40_000, 1 << 20)]
)
@pytest.mark.parametrize("make", AWKWARD.values(), ids=AWKWARD)
def test_awkward_numbers_and_strides(make, size, chunk, monkeypatch):
    monkeypatch.setattr(statistics, "CPU_CHUNK", chunk)
    x = make(size)
    check_statistics(statistics.statistics(x), x)
    check_statistics(row_of(x), x)


@pytest.mark.parametrize("mean", [0, 5, 9, 1000])
def test_millions_of_elements_stay_accurate(mean):
    x = torch.randn(2_200_000) + mean
    check_statistics(row_of(x), x)


def test_an_expanded_tensor_is_never_written_out():
    row = row_of(torch.tensor([1.0, 3.0, nan]).expand(10**12, 3))
    assert list(row[STATISTICS]) == pytest.approx([1, 3, 2, 1, 10**12, 0])


LAYOUTS = {
    "coo": torch.Tensor.to_sparse,
    "uncoalesced": lambda x: torch.sparse_coo_tensor([[0, 0, 2]], x[:3], x.shape),
    "csr": torch.Tensor.to_sparse_csr,
    "csc": torch.Tensor.to_sparse_csc,
    "bsr": lambda x: x.to_sparse_bsr((2, 2)),
    "nothing stored": lambda x: torch.zeros_like(x).to_sparse(),
    "everything stored": lambda x: (x + 1).to_sparse(),
    "mkldnn": torch.Tensor.to_mkldnn,
}


@pytest.mark.parametrize("convert", LAYOUTS.values(), ids=LAYOUTS)
def test_other_layouts_count_their_implicit_zeros(convert):
    if convert is torch.Tensor.to_mkldnn and not torch.backends.mkldnn.is_available():
        pytest.skip("torch was built without oneDNN")
    x = convert(torch.randn(4, 6).relu())
    check_statistics(row_of(x), x.to_dense())


def test_quantized_tensors_give_their_real_values():
    x = torch.quantize_per_tensor(torch.randn(50), 0.1, 3, torch.qint8)
    check_statistics(row_of(x), x.dequantize())


@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
def test_nested_tensors(layout):
    parts = [torch.randn(2, 3), torch.randn(4, 3)]
    trace = ts.trace(lambda x: x * 2, torch.nested.nested_tensor(parts, layout=layout))
    assert ops(trace) == ["mul"]
    same(trace.output.unbind(), [part * 2 for part in parts])
    check_statistics(trace.steps.iloc[0], torch.cat(parts) * 2)


@pytest.mark.parametrize(
    ("model", "x"),
    [
        (torch.exp, torch.ones(2, 3, device="meta")),
        (torch.vmap(torch.exp), torch.ones(4, 2, 3)),
        (lambda x: x.view(torch.bits8), torch.ones(2, 3, dtype=torch.uint8)),
    ],
    ids=["meta", "vmap", "bits"],
)
def test_unreadable_tensors_keep_their_shape_and_the_trace_says_so(model, x):
    trace = ts.trace(model, x)
    row = trace.steps.query("op in ('exp', 'view')").iloc[0]
    assert row["shape"] == (2, 3)
    assert row[STATISTICS].isna().all()
    assert noted(trace, "no statistics")


def shrunk(tensor, nbytes=0):
    tensor.untyped_storage().resize_(nbytes)
    return tensor


def with_freed_values(convert):
    def make():
        tensor = convert(torch.ones(400, 400))
        shrunk(tensor.values())
        return tensor

    return make


def fake():
    with torch._subclasses.FakeTensorMode():
        return torch.ones(3)


UNREADABLE = {
    "freed": lambda: shrunk(torch.ones(100_000)),
    "freed parameter": lambda: shrunk(nn.Parameter(torch.ones(100_000))),
    "freed scalar": lambda: shrunk(torch.tensor(1)),
    "one byte short": lambda: shrunk(torch.ones(100), 399),
    "offset beyond": lambda: shrunk(torch.ones(100)[50:], 200),
    "stride beyond": lambda: shrunk(torch.ones(10, 10)[:, 0], 360),
    "meta": lambda: torch.ones(3, device="meta"),
    "fake": fake,
    "lazy": nn.UninitializedParameter,
    "coo": with_freed_values(torch.Tensor.to_sparse),
    "csr": with_freed_values(torch.Tensor.to_sparse_csr),
    "jagged": with_freed_values(lambda x: torch.nested.nested_tensor([x], layout=torch.jagged)),
}


@pytest.mark.parametrize("make", UNREADABLE.values(), ids=UNREADABLE)
def test_a_tensor_without_its_elements_is_never_read(make):
    tensor = make()
    # Kept out of the assertion, whose report would print the tensor.
    found = statistics.is_readable(tensor), statistics.statistics(tensor)
    assert found == (False, None)


def test_the_meter_does_not_read_a_freed_tensor():
    freed = shrunk(torch.ones(100_000))
    value = describe(freed)
    measured = Meter().measure(value, freed)
    assert (measured, value.stats) == (False, None)


def test_readable_tensors():
    x = torch.ones(4, 6, requires_grad=True)
    tensors = [make(20) for make in AWKWARD.values()]
    tensors += [x.to_sparse(), x.to_sparse_csr(), shrunk(torch.ones(10, 10)[:, 0], 364)]
    tensors += [shrunk(torch.ones(5)[:0]), shrunk(torch.ones(9)[:1].expand(9), 4)]
    tensors += [torch.nested.as_nested_tensor([x], layout=y) for y in (torch.strided, torch.jagged)]
    tensors += [torch.quantize_per_tensor(torch.ones(50), 0.1, 3, torch.quint4x2)]
    nodes = next_autograd_number()
    assert all(map(statistics.is_readable, tensors))
    assert next_autograd_number() == nodes


def test_a_vmapped_tensor_is_as_readable_as_the_one_it_wraps():
    found = []
    for x in (torch.ones(3, 2), shrunk(torch.ones(3, 2))):
        torch.vmap(lambda row: found.append(statistics.is_readable(row)) or torch.ones(()))(x)
    assert found == [True, False]


def test_steps_inside_a_gradient_transform_are_measured():
    x = torch.randn(5)
    steps = ts.trace(torch.func.grad(lambda x: x.exp().sum()), x).steps
    check_statistics(steps.query("op == 'exp'").iloc[0], x.exp())


def test_uninitialised_memory_has_no_statistics():
    steps = ts.trace(lambda: torch.empty(1000).view(10, 100).fill_(2)).steps
    assert steps[STATISTICS][:2].isna().all(axis=None)
    assert list(steps[STATISTICS].iloc[2]) == [2, 2, 2, 0, 0, 0]


def test_statistics_can_be_turned_off():
    steps = ts.load(torch.exp, stats=False).run(torch.ones(2)).steps
    assert steps["shape"][0] == (2,)
    assert steps[STATISTICS].isna().all(axis=None)


def test_autocast_does_not_round_the_statistics():
    x = torch.randn(5000)
    with torch.autocast("cpu"):
        row = row_of(x)
    check_statistics(row, x)


VIEWS = {
    "view": lambda y: y.view(2, 2),
    "other dtype": lambda y: y.view(torch.int32),
    "reshape": lambda y: y.reshape(4, 1).T.contiguous(),
    "itself": lambda y: y.float(),
    "slice": lambda y: y[1:],
    "expand": lambda y: y.expand(3, 4),
    "roll": lambda y: y.roll(1),
    "keyword": lambda y: torch.transpose(input=y[None], dim0=0, dim1=1),
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_views_have_the_statistics_of_their_own_elements(view):
    trace = ts.trace(lambda x: view(x + 1), torch.randn(4))
    check_statistics(trace.steps.iloc[-1], trace.output)


@torch.library.custom_op("tensorscope_tests::double_in_place", mutates_args=["x"])
def double_in_place(x: torch.Tensor) -> None:
    x.mul_(2)


UNANNOUNCED_WRITES = {
    "custom op": double_in_place,
    "numpy": lambda y: y.numpy().fill(7),
    "set_data": lambda y: setattr(y, "data", torch.arange(4.0)),
    "running mean": lambda y: F.batch_norm(torch.randn(3, 4), y, torch.ones(4), training=True),
    "max_norm": lambda y: F.embedding(torch.tensor([0]), y.view(1, 4), max_norm=0.1),
}


@pytest.mark.parametrize("name", WRITES | UNANNOUNCED_WRITES)
def test_a_view_does_not_reuse_statistics_from_before_a_write(name):
    def model(x):
        y = x + 1
        (WRITES | UNANNOUNCED_WRITES)[name](y)
        return y.view(2, 2)

    trace = ts.trace(model, torch.tensor([-3.0, 1, 2, 4]))
    check_statistics(trace.steps.iloc[-1], trace.output)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("edit", [torch.neg, torch.neg_])
def test_a_view_does_not_reuse_statistics_from_before_a_hook(edit, mode):
    scope = ts.load(Lambda(lambda m, x: m.inner(x).view(2, 2), inner=nn.Sigmoid()))
    scope.hook("inner", lambda name, x, layer: edit(x))
    with mode():
        trace = scope.run(torch.randn(4))
    assert trace.output.max() < 0
    check_statistics(trace.steps.iloc[-1], trace.output)


def test_a_view_of_an_accumulated_gradient_is_measured_again():
    def model(weight):
        for _ in range(2):
            weight.sum().backward()
            flat = weight.grad.view(-1)
        return flat

    trace = ts.trace(model, torch.ones(2, 2, requires_grad=True))
    assert list(trace.steps.query("op == 'view'")["max"]) == [1, 2]


def test_a_module_row_has_the_statistics_of_its_output():
    trace = ts.trace(nn.Sequential(nn.Linear(3, 5), nn.ReLU(inplace=True)), torch.randn(4, 3))
    check_statistics(trace.modules.iloc[0], trace.output)
    assert trace.modules["min"][1] == trace.steps["min"][0] < 0


def test_a_measured_tensor_can_still_be_resized():
    ts.trace(torch.exp, torch.ones(5)).output.resize_(1000)


def test_numpys_error_settings_do_not_reach_the_statistics():
    x = torch.tensor([1e-30, 1.0, 2e-30])
    for setting in ("raise", "warn"):
        with np.errstate(all=setting), warnings.catch_warnings(action="error"):
            row = row_of(x)
        check_statistics(row, x)


def test_the_path_for_devices_never_reads_a_value(monkeypatch):
    """Reading a meta tensor raises."""
    monkeypatch.setattr(statistics, "_DEVICE_CHUNK", 300)
    for dtype in (torch.float16, torch.float64, torch.int64, torch.uint64):
        x = torch.empty(1000, dtype=dtype, device="meta")
        offsets = torch.empty(4, dtype=torch.int64, device="meta")
        found = [statistics._summarise(v) for v in (x, x.view(-1, 10)[:, 1:], x.unfold(0, 99, 1))]
        found.append(statistics._summarise_jagged(x.view(-1, 10), offsets[:-1], offsets[1:]))
        assert all(len(x.parts) > 1 and all(part.is_meta for part in x.parts) for x in found)
