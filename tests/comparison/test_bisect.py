"""A plan is as small as can be, and does what it says when its user applies it."""

import copy
import itertools
import math
import random

import numpy as np
import onnx
import onnxruntime as ort
import pytest
import torch
from onnxruntime import quantization
from onnxruntime.transformers.float16 import convert_float_to_float16
from torch import nn
from torch.ao.quantization import quantize_fx

import tensorscope as ts
from tensorscope.comparison.bisection.plan import Part
from tensorscope.comparison.bisection.search import fewest
from tests.comparison.models import changed, convnet, exported, headline
from tests.comparison.test_compiled import dynamos_caches, inside, silu, swapping

pytestmark = pytest.mark.filterwarnings("ignore")


def relative(expected, actual):
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))


@torch.no_grad()
def error_of(reference, candidate, x):
    return relative(reference(x).numpy(), candidate(x).float().numpy())


@pytest.fixture
def uneven():
    """Two layers have a weight that sets the scale, for an input that is always zero."""
    torch.manual_seed(0)
    model = nn.Sequential(*(x for _ in range(5) for x in (nn.Linear(16, 16), nn.ReLU())))[:-1]
    with torch.no_grad():
        for number, size in ((2, 8), (6, 25)):
            model[number - 2].weight[0], model[number - 2].bias[0] = 0, -1
            model[number].weight[0, 0] = size
        for layer in model[::2]:
            layer.weight[1:, 1:] *= 2.5
    return model.eval()


@pytest.fixture
def rows():
    return torch.randn(32, 16, generator=torch.Generator().manual_seed(1))


@pytest.mark.parametrize("count", [1, 7, 200])
def test_the_search_finds_the_fewest_of_independent_errors(count):
    draw = random.Random(count)
    harm = {Part(str(x), "", ""): draw.lognormvariate(0, 2) for x in range(count)}

    def error(kept):
        return math.hypot(*(size for part, size in harm.items() if part not in kept))

    ranked = sorted(harm, key=harm.get, reverse=True)
    for target in (error(()) / 2, error(()) / 20):
        least = next(x for x in range(count + 1) if error(ranked[:x]) <= target)
        assert fewest(list(harm), error, target).kept == ranked[:least]


def test_the_search_does_not_trust_its_ranking():
    first, second, third = parts = [Part(x, "", "") for x in "abc"]
    errors = {(): 9, (third,): 1, (first, second): 1, (first, third): 2, (second, third): 3}

    def error(kept):
        return errors.get(tuple(x for x in parts if x in kept), 9 * (len(kept) < 3))

    assert fewest(parts, error, 1).kept == [third]


def dynamic_int8(model, leave=()):
    names = {name for name, x in model.named_modules() if type(x) is nn.Linear} - {*leave}
    return torch.ao.quantization.quantize_dynamic(model, names)


def test_dynamic_int8_modules(uneven, rows):
    candidate = dynamic_int8(uneven)
    plan = ts.bisect(uneven, candidate, rows, target=0.03)
    assert (plan.modules, plan.nodes) == (["6", "2"], [])
    assert plan.original_error == pytest.approx(error_of(uneven, candidate, rows), rel=1e-3)
    applied = error_of(uneven, dynamic_int8(uneven, plan.modules), rows)
    assert plan.error == pytest.approx(applied, rel=1e-3)
    assert applied <= 0.03 < min(error_of(uneven, dynamic_int8(uneven, x), rows) for x in "02468")
    assert not any("forward" in vars(x) for x in candidate.modules())

    assert headline(plan) == "leave 2 modules as in the reference"
    assert list(plan.table.in_plan) == [True, True, False, False, False]
    assert plan.plot().layout.xaxis.ticktext == ("as it is", "+ 6", "+ 2")
    assert plan.table.harm.is_monotonic_decreasing
    assert list(plan.plot().data[0].y) == [plan.original_error, *plan.table.error[:2]]


def test_static_int8_modules(uneven, rows):
    ao = torch.ao.quantization
    model = nn.Sequential(ao.QuantStub(), *uneven, ao.DeQuantStub()).eval()
    observed = copy.deepcopy(model)
    observed.qconfig = ao.default_qconfig
    ao.prepare(observed, inplace=True)(rows)
    plan = ts.bisect(model, quantised := ao.convert(observed), rows, target=0.06)
    assert plan.modules == ["7", "3"]
    assert plan.error <= 0.06 < plan.original_error
    assert ts.bisect(model, quantised, rows, target=0).error == 0


@pytest.mark.parametrize("traced", [False, True], ids=["eager", "fx"])
def test_a_fused_module_stands_for_its_norm_and_relu_too(traced):
    ao, x = torch.ao.quantization, torch.randn(4, 3, 6, 6)
    model = convnet()
    model[1].running_mean[0], model[3].weight.data[0, 0, 0, 0] = 1e3, 40
    if traced:
        mapping = ao.QConfigMapping().set_global(ao.default_qconfig)
        observed = quantize_fx.prepare_fx(copy.deepcopy(model), mapping, (x,))
    else:
        model = ao.QuantWrapper(model).eval()
        groups = [[f"module.{y}" for y in names] for names in ("012", "345")]
        observed = ao.fuse_modules(model, groups)
        observed.qconfig = ao.default_qconfig
        ao.prepare(observed, inplace=True)
    observed(x)
    plan = ts.bisect(
        model, (quantize_fx.convert_fx if traced else ao.convert)(observed), x, target=0.01
    )
    assert plan.modules == ["3" if traced else "module.3"]
    assert plan.error <= 0.01 < plan.original_error


def test_a_traced_graph_does_not_round_around_a_float_module(rows):
    def quantised(leave):
        mapping = torch.ao.quantization.QConfigMapping()
        for name in {"0", "2", "4"} - {*leave}:
            mapping.set_module_name(name, torch.ao.quantization.default_qconfig)
        observed = quantize_fx.prepare_fx(copy.deepcopy(model), mapping, (rows,))
        observed(rows)
        return quantize_fx.convert_fx(observed)

    torch.manual_seed(0)
    model = nn.Sequential(*(x for _ in range(3) for x in (nn.Linear(16, 16), nn.GELU()))).eval()
    model[2].bias.data[0], model[4].weight.data[:, 0] = 100, 0
    plan = ts.bisect(model, quantised(()), rows, target=0.05)
    assert sorted(plan.modules) == ["2", "4"]
    assert plan.error == pytest.approx(error_of(model, quantised(plan.modules), rows), rel=0.01)


class Rounding(nn.Module):
    step = 1e-6

    def forward(self, x):
        return (x / self.step).round() * self.step


def test_hooks_and_plain_attributes_belong_to_their_module(rows):
    model = nn.Sequential(nn.Linear(16, 4), Rounding(), nn.Linear(4, 4), nn.Linear(4, 4))
    model[0].register_forward_hook(lambda module, args, y: 2 * y)
    other = changed(model, "1", step=0.5)
    other[0].register_forward_pre_hook(lambda module, args: args[0].round())
    plan = ts.bisect(model, other, rows, target=0)
    assert (sorted(plan.modules), plan.error) == (["0", "1"], 0)
    assert error_of(model, other, rows) == pytest.approx(plan.original_error)


def test_fused_attention_is_off_for_every_error(x):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 2).eval()
    other = changed(changed(model, "", use_nested_tensor=False), "layers.1.norm1", eps=1.0)
    mask = torch.arange(5) >= torch.tensor([[5], [2]])
    plan = ts.bisect(model, other, x, kwargs={"src_key_padding_mask": mask}, target=1e-4)
    assert plan.modules == ["layers.1.norm1"]
    assert "zeros at padded positions" in plan.notes[0]


class Spike(nn.Module):
    """The tensor between its two layers is too large for float16."""

    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(16, 16), nn.Linear(16, 16)
        self.up.weight.data *= 1e5
        self.down.weight.data /= 1e4

    def forward(self, x):
        return self.down(self.up(x * 10))


def autocast(model):
    return torch.autocast("cpu", torch.float16)(lambda x: model(x))


@pytest.mark.parametrize("lowered", [lambda x: ts.load(x, dtype="float16"), autocast])
def test_an_overflow_between_two_modules_needs_their_parent(rows, lowered):
    model = nn.Sequential(nn.Linear(16, 16), nn.Sequential(nn.Tanh(), Spike()), nn.Linear(16, 2))
    plan = ts.bisect(model, lowered(model), rows)
    assert (plan.modules, plan.original_error) == (["1.1"], math.inf)
    assert 0 < plan.error < 0.01
    assert max(plan.plot().data[0].y) < math.inf


def test_an_overflow_between_the_models_own_children_needs_both(rows):
    plan = ts.bisect(model := Spike(), ts.load(model, dtype="float16"), rows)
    assert (sorted(plan.modules), plan.error < 0.01) == (["down", "up"], True)
    assert plan.notes[0].startswith("Do not cast a tensor")


def test_a_candidate_that_meets_the_target_needs_nothing(net, x):
    plan = ts.bisect(net, ts.load(net, dtype="float16"), x)
    assert (plan.modules, headline(plan)) == ([], "it meets the target already")
    assert 0 < plan.error == plan.original_error


def test_a_target_out_of_reach_is_not_claimed(net, x):
    other = changed(net, "blocks.0.norm", eps=10.0)
    plan = ts.bisect(net, lambda x: other(x) * 1.02, x)
    assert headline(plan) == "no choice of modules was found that meets the target"
    assert (plan.modules, plan.error) == (["blocks.0.norm"], pytest.approx(0.02, rel=1e-3))


def test_neither_model_changes(rows):
    model = nn.Sequential(nn.Linear(16, 4), nn.BatchNorm1d(4), nn.Dropout())
    other = changed(model, "1", eps=1.0)
    before = copy.deepcopy([model.state_dict(), other.state_dict(), torch.get_rng_state()])
    assert ts.bisect(model, other, rows).modules == ["1"]
    torch.testing.assert_close(
        [model.state_dict(), other.state_dict(), torch.get_rng_state()], before
    )


def test_miscompiled_modules(x):
    torch.compiler.reset()
    model = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), Gelu()) for _ in range(3)))
    wrong = [inside(model[0][1]), inside(model[2][1])]
    backend = swapping(nn.functional.gelu, silu, lambda node: any(x(node) for x in wrong))
    before = dynamos_caches()
    plan = ts.bisect(model, torch.compile(model, backend=backend, fullgraph=True), x, target=1e-5)
    assert (sorted(plan.modules), plan.error) == (["0.1", "2.1"], 0)
    assert headline(plan) == "leave 2 modules uncompiled"
    assert dynamos_caches() == before


def test_the_plan_reaches_into_a_compiled_submodule(x):
    torch.compiler.reset()
    model = nn.Sequential(nn.Linear(8, 8), nn.Sequential(nn.Linear(8, 8), Gelu()))
    other = copy.deepcopy(model)
    other[1] = torch.compile(other[1], backend=swapping(nn.functional.gelu, silu))
    plan = ts.bisect(model, other, x)
    assert (plan.modules, headline(plan)) == (["1.1"], "leave 1 module uncompiled")


class Gelu(nn.Module):
    def forward(self, x):
        return nn.functional.gelu(x, approximate="none")


class Batches(quantization.CalibrationDataReader):
    def __init__(self, x):
        self.batches = iter([{"x": x.numpy()}])

    def get_next(self):
        return next(self.batches, None)


def dynamic(source, path, x, leave=()):
    quantization.quantize_dynamic(source, path, nodes_to_exclude=list(leave), reduce_range=True)


def static(kind):
    def quantise(source, path, x, leave=()):
        unsigned = quantization.QuantType.QUInt8
        options = {"activation_type": unsigned, "weight_type": unsigned}
        quantization.quantize_static(
            source, path, Batches(x), kind, nodes_to_exclude=list(leave), **options
        )

    return quantise


def half(source, path, x, leave=()):
    model = onnx.load(source)
    onnx.save(
        convert_float_to_float16(model, keep_io_types=True, node_block_list=list(leave)), path
    )


def file_error(reference, candidate, x):
    sessions = (ort.InferenceSession(path) for path in (reference, candidate))
    return relative(*(session.run(None, {"x": x.numpy()})[0] for session in sessions))


def bisected_and_applied(model, x, convert, share, folder, slack=1e-5, **options):
    source = exported(model, (x,), folder / "float.onnx", input_names=["x"], **options)
    convert(source, candidate := folder / "low.onnx", x)
    original = file_error(source, candidate, x)
    target = share * original if math.isfinite(original) else share
    plan = ts.bisect(source, candidate, x, target=target)
    convert(source, candidate, x, plan.nodes)
    assert plan.error == pytest.approx(file_error(source, candidate, x), rel=0.02, abs=slack)
    assert plan.error <= target
    return plan


QDQ, OPERATORS = map(static, (quantization.QuantFormat.QDQ, quantization.QuantFormat.QOperator))


@pytest.mark.parametrize(("convert", "suffix"), [(dynamic, "_MatMul"), (QDQ, ""), (OPERATORS, "")])
def test_the_names_work_in_nodes_to_exclude(uneven, rows, convert, suffix, tmp_path):
    plan = bisected_and_applied(uneven, rows, convert, 0.2, tmp_path)
    assert (plan.nodes[0], plan.modules[:2]) == (f"/6/Gemm{suffix}", ["6", "2"])
    source, fewer = tmp_path / "float.onnx", tmp_path / "fewer.onnx"
    for nodes in itertools.combinations(plan.nodes, len(plan.nodes) - 1):
        convert(source, fewer, rows, nodes)
        assert file_error(source, fewer, rows) > plan.target
    assert f'nodes_to_exclude=["/6/Gemm{suffix}", ' in repr(plan)


class Residual(nn.Module):
    def forward(self, x):
        return (x + x.sigmoid()).relu()


@pytest.mark.parametrize("convert", [QDQ, OPERATORS])
def test_nodes_that_only_move_integers_follow_their_layer(convert, tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(4, 4, 1), nn.MaxPool2d(2)),
        Residual(),
        *(nn.Flatten(), nn.Linear(16, 8), nn.Softplus(), nn.Linear(8, 8)),
    )
    model[3].weight.data[0, 0], model[0].bias.data[0] = 30, -9
    x = torch.randn(8, 3, 10, 10)
    # Once the convolution is float, the pooling after it is calibrated to a scale of its own.
    plan = bisected_and_applied(model.eval(), x, convert, 0.3, tmp_path, slack=1e-3)
    assert plan.nodes[0] == "/3/Conv"
    assert not {"Relu", "MaxPool", "Flatten", "Softplus"} & {*plan.table.op}


def test_an_embedding_of_constant_positions_is_a_layer(rows, tmp_path):
    class Positions(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.out = nn.Embedding(40, 16), nn.Linear(16, 16)
            self.table.weight.data[-1] = 100

        def forward(self, x):
            return self.out(x + self.table(torch.arange(x.shape[0])))

    options = {"do_constant_folding": False}
    plan = bisected_and_applied(Positions(), rows, dynamic, 0.3, tmp_path, **options)
    assert plan.nodes == ["/table/Gather"]


def test_the_names_work_in_node_block_list(rows, tmp_path):
    model = nn.Sequential(nn.Linear(16, 16), nn.Tanh(), Spike(), nn.Linear(16, 2)).eval()
    model[2].up.weight.data *= 10
    plan = bisected_and_applied(model, rows, half, 0.01, tmp_path)
    assert "/2/up/Gemm" in plan.nodes
    assert set(plan.modules) <= {"2.up", "2.down"}
    assert "node_block_list=[" in repr(plan)


def test_the_casts_between_blocked_nodes_count(rows, tmp_path):
    model = nn.Sequential(nn.Linear(16, 16), Spike(), nn.Linear(16, 2)).eval()
    model[1].up.weight.data *= 10
    model[1].down.weight.data /= 1e4
    model[1].down.bias = model[2].bias = None
    source = exported(model, (rows,), tmp_path / "float.onnx", input_names=["x"])
    half(source, candidate := tmp_path / "half.onnx", rows)
    plan = ts.bisect(source, candidate, rows)
    half(source, candidate, rows, plan.nodes)
    assert plan.target < plan.error == pytest.approx(file_error(source, candidate, rows), rel=0.02)
    assert '"/1/up/Gemm"' in plan.notes[0]


def test_nodes_without_names_are_not_given_made_up_ones(uneven, rows, tmp_path):
    model = onnx.load(source := exported(uneven, (rows,), tmp_path / "f.onnx", input_names=["x"]))
    for node in model.graph.node:
        node.name = ""
    onnx.save(model, source)
    dynamic(source, tmp_path / "q.onnx", rows)
    plan = ts.bisect(source, tmp_path / "q.onnx", rows, target=0.05)
    assert (plan.nodes, plan.table.in_plan.any()) == ([], True)
    assert "have no name" in plan.notes[0]


def test_what_cannot_be_bisected_says_why(uneven, rows, tmp_path):
    source = exported(uneven, (rows,), tmp_path / "f.onnx")
    other = exported(changed(uneven, "0", bias=None), (rows,), tmp_path / "other.onnx")
    for sides, options, words in [
        ((uneven, uneven), {"target": -1}, "`target` is a relative error"),
        ((uneven, uneven), {"target": math.nan}, "`target` is a relative error"),
        ((uneven, uneven), {"kwargs": 1}, "`kwargs` is a dict"),
        ((ts.trace(uneven, rows), uneven), {}, "takes no trace"),
        ((uneven, source), {}, "only against another ONNX file"),
        ((source, other), {}, "No layer of f.onnx was found quantised"),
        ((torch.sin, torch.cos), {}, "no submodule in common"),
        ((uneven, lambda x: uneven(x)[:1]), {}, r"has the shape \(32, 16\) in the reference"),
    ]:
        with pytest.raises(ts.UsageError, match=words):
            ts.bisect(*sides, rows, **options)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        ts.bisect(uneven, nn.Linear(3, 3), rows)


def test_a_modules_name_stays_text(rows):
    model = nn.Sequential()
    model.add_module('<b>"$x', nn.LayerNorm(16))
    model.add_module("last", nn.Tanh())
    plan = ts.bisect(model, changed(model, '<b>"$x', eps=9.0), rows)
    assert "<b>" not in plan._repr_html_() + "".join(plan.plot().layout.xaxis.ticktext)
    assert eval(repr(plan).splitlines()[-1]) == plan.modules == ['<b>"$x']
