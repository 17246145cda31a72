"""Statistics of random views of extreme numbers, against exact arithmetic on fractions."""

import math
import random
from collections import Counter
from decimal import Decimal
from fractions import Fraction

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import tensorscope as ts
from tensorscope.tracing import statistics
from tensorscope.tracing.dataflow import describe
from tensorscope.tracing.meter import Meter
from tests.gpu.stand_ins import measure_as_on_a_gpu

pytestmark = pytest.mark.filterwarnings("ignore:.*(prototype|deprecated)")


def check_exactly(stats, numbers, tolerance):
    finite = Counter(x for x in numbers if math.isfinite(x))
    count = finite.total()
    assert (stats.nan, stats.inf) == (sum(map(math.isnan, numbers)), sum(map(math.isinf, numbers)))
    if not count:
        assert all(map(math.isnan, stats[:4]))
        return
    assert (stats.min, stats.max) == (float(min(finite)), float(max(finite)))
    mean = sum(Fraction(x) * n for x, n in finite.items()) / count
    variance = sum((Fraction(x) - mean) ** 2 * n for x, n in finite.items()) / max(count - 1, 1)
    std = float((Decimal(variance.numerator) / variance.denominator).sqrt())
    denormal = 2e-323
    slack = tolerance * min(std, max(-stats.min, stats.max)) + denormal
    assert stats.mean == pytest.approx(float(mean), rel=tolerance, abs=slack)
    expected = std if count > 1 else math.nan
    assert stats.std == pytest.approx(expected, rel=tolerance, abs=denormal, nan_ok=True)


def random_numbers(rng, dtype, count):
    """Spread over the dtype's whole range, or crowded within a few last digits anywhere in it."""
    if not dtype.is_floating_point:
        info = torch.iinfo(dtype)
        centre = rng.choice([info.min, info.max, 0, 2**53, rng.randint(info.min, info.max)])
        width = 2 ** rng.choice([0, 2, 11, 30, 64])
        low, high = max(centre - width, info.min), min(centre + width, info.max)
        return torch.tensor([rng.randint(min(low, high), high) for _ in range(count)], dtype=dtype)
    info = torch.finfo(dtype)
    anywhere = 2 ** rng.uniform(math.log2(info.tiny), math.log2(info.max) - 1)
    scale = rng.choice([info.max, info.tiny, 1.0, anywhere, anywhere]) * rng.choice([1, -1])
    width = rng.choice([2, 1, 1e-3, 4 * info.eps])
    numbers = [scale * (1 - width * rng.random()) for _ in range(count)]
    for special in rng.sample([math.nan, math.inf, -math.inf, 0.0], rng.choice([0, 0, 0, 1, 4])):
        numbers[rng.randrange(count)] = special
    return torch.tensor(numbers, dtype=dtype)


def random_view(rng, dtype):
    shape = [rng.randint(1, 14) for _ in range(rng.randint(1, 3))]
    strides = [rng.choice([0, 1, 1, 1, 2, 3, 14, 31]) for _ in shape]
    offset = rng.randrange(3)
    count = offset + 1 + sum((n - 1) * step for n, step in zip(shape, strides, strict=True))
    return random_numbers(rng, dtype, count).as_strided(shape, strides, offset)


@pytest.fixture(params=["cpu", "cpu in chunks", "device", "device in chunks"])
def path(request, monkeypatch):
    if "chunks" in request.param:
        monkeypatch.setattr(statistics, "CPU_CHUNK", 50)
        monkeypatch.setattr(statistics, "_DEVICE_CHUNK", 50)
    if "device" in request.param:
        measure_as_on_a_gpu(monkeypatch)
    return request.param


TOLERANCES = {
    torch.float64: 1e-12,
    torch.int64: 1e-12,
    torch.uint64: 1e-12,
    torch.int32: 1e-4,
    torch.float32: 1e-4,
    torch.float16: 1e-4,
    torch.bfloat16: 1e-4,
}


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
def test_any_view_of_any_numbers(dtype, path):
    rng = random.Random(f"{dtype} {path}")
    for _ in range(60):
        numbers = (x := random_view(rng, dtype)).flatten().tolist()
        in_float32 = "device" in path and dtype is torch.int64 and max(map(abs, numbers)) <= 2**24
        check_exactly(statistics.statistics(x), numbers, 1e-6 if in_float32 else TOLERANCES[dtype])


def test_the_short_cut_for_ordinary_tensors():
    rng = random.Random(0)
    for _ in range(200):
        x = random_view(rng, torch.float32)
        value = describe(x)
        assert Meter().measure(value, x)
        check_exactly(value.stats, x.flatten().tolist(), 1e-4)


def test_several_tensors_taken_as_one(path):
    rng = random.Random(path)
    for _ in range(20):
        views = [random_view(rng, torch.float64) for _ in range(3)]
        stats = statistics.combine(*map(statistics.summarise, views))
        check_exactly(stats, [x for view in views for x in view.flatten().tolist()], 1e-12)


@pytest.mark.parametrize(
    ("x", "std"),
    [
        (1_700_000_000_123_456_789 + torch.tensor([0, 3, 6]), 3),
        (torch.tensor([1e200, 2e200, 3e200], dtype=torch.float64), 1e200),
        (torch.tensor([1e-200, 2e-200, 3e-200], dtype=torch.float64), 1e-200),
    ],
)
def test_a_trace_shows_the_std_of_extreme_numbers(x, std):
    assert ts.trace(torch.clone, x).steps["std"][0] == pytest.approx(std, rel=1e-12, abs=0)


def test_a_jagged_tensor_counts_only_its_samples(path):
    rng = random.Random(path)
    for _ in range(30):
        rows, samples = rng.randint(1, 20), rng.randint(1, 4)
        buffer = random_numbers(rng, torch.float64, rows * 6).view(rows, 2, 3)
        offsets = sorted(rng.randint(0, rows) for _ in range(samples + 1))
        if rng.random() < 0.3:
            offsets[0], offsets[-1] = 0, rows
        lengths = torch.tensor([rng.randint(0, rows - start) for start in offsets[:-1]])
        x = torch.nested.nested_tensor_from_jagged(
            buffer, torch.tensor(offsets), rng.choice([None, lengths])
        )
        counts = x.offsets().diff() if x.lengths() is None else lengths
        shown = torch.cat([buffer[i : i + n] for i, n in zip(offsets, counts, strict=False)])
        for view in (x, x.transpose(1, 2)):
            check_exactly(statistics.statistics(view), shown.flatten().tolist(), 1e-12)


def test_padding_that_a_jagged_view_leaves_out_is_no_nan():
    padded = torch.tensor([[1.0, 2, math.nan], [3, math.nan, math.nan]])[..., None]
    x = torch.nested.narrow(padded, 1, 0, torch.tensor([2, 1]), layout=torch.jagged)
    assert statistics.statistics(x) == (1, 3, 2, 1, 0, 0)


def test_a_view_of_a_strided_nested_tensor_counts_only_its_own_elements():
    x = torch.nested.nested_tensor([torch.randn(2, 4), torch.randn(3, 4)]).chunk(2, -1)[1]
    check_exactly(statistics.statistics(x), torch.cat(x.unbind()).flatten().tolist(), 1e-5)


class LargestAllocation(TorchDispatchMode):
    def __init__(self, known):
        super().__init__()
        self.known, self.nbytes = known.untyped_storage().data_ptr(), 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.untyped_storage().data_ptr() != self.known:
            self.nbytes = max(self.nbytes, result.untyped_storage().nbytes())
        return result


LARGE_VIEWS = {
    "slice": lambda x: x.view(100, -1)[:, :-1],
    "one long row": lambda x: x.view(2, -1)[:, 1:],
    "few windows": lambda x: x.unfold(0, 3, 1),
    "many windows": lambda x: x.unfold(0, 200, 1),
    "patches": lambda x: x.view(100, -1).unfold(0, 5, 2).unfold(1, 5, 2),
    "broadcast slice": lambda x: x.view(100, 1, -1)[..., 1:].expand(-1, 7, -1),
}


@pytest.mark.parametrize("view", LARGE_VIEWS.values(), ids=LARGE_VIEWS)
def test_no_temporary_is_much_larger_than_a_chunk(view, monkeypatch):
    monkeypatch.setattr(statistics, "CPU_CHUNK", 1000)
    x = view(torch.randn(20_000))
    with LargestAllocation(x) as largest:  # `summarise` would hide its work from the mode
        pending = statistics._summarise(x)
    assert 0 < largest.nbytes <= 2 * 8 * 1000
    assert statistics.combine(pending).std == pytest.approx(x.double().std().item(), rel=1e-5)


def test_windows_are_counted_and_not_visited():
    windows = torch.tensor([0.0, 2.0]).repeat(100_000).unfold(0, 100_000, 1)
    assert statistics.statistics(windows) == pytest.approx((0, 2, 1, 1, 0, 0))


def test_a_quantized_view(path):
    x = torch.quantize_per_tensor(torch.randn(20, 20), 0.1, 3, torch.qint8)
    by_channel = torch.quantize_per_channel(
        torch.randn(20, 20), torch.rand(20) + 0.1, torch.zeros(20).long(), 0, torch.qint8
    )
    for view in (x, x[:, 1:], x.t(), by_channel):
        check_exactly(statistics.statistics(view), view.dequantize().flatten().tolist(), 1e-4)
