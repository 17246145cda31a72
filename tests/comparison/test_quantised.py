"""Files from onnxruntime's own quantiser, converter and optimiser, against their originals."""

import copy

import numpy as np
import onnx
import pytest
import torch
from onnxruntime import quantization
from onnxruntime.transformers.float16 import convert_float_to_float16
from onnxruntime.transformers.optimizer import optimize_model
from torch import nn

import tensorscope as ts
from benchmarks.planted_roundings import OneBatch, flattened, output_of, ruined
from tensorscope.comparison import harm
from tests.comparison.models import exported

UINT8 = quantization.QuantType.QUInt8
FORMS = ["QDQ", "QOperator", "dynamic"]


def saved(model, x, folder, flat=False):
    path = exported(model.eval(), (x,), folder / "float.onnx", False)
    if flat:
        onnx.save(flattened(onnx.load(path)), path)
    return path


def quantised(path, x, form="QDQ", **options):
    """With unsigned weights, whose sums overflow on no processor."""
    result, options = path.with_stem(form), {"weight_type": UINT8} | options
    if form == "dynamic":
        quantization.quantize_dynamic(path, result, **options)
    else:
        batches = OneBatch({onnx.load(path).graph.input[0].name: x.numpy()})
        kind = quantization.QuantFormat[form]
        quantization.quantize_static(path, result, batches, kind, activation_type=UINT8, **options)
    return result


def mlp():
    layers = [x for _ in range(4) for x in (nn.Linear(16, 16), nn.Tanh())]
    for layer in layers[::2]:
        nn.init.normal_(layer.weight, std=0.25)
    return nn.Sequential(*layers[:-1]).eval()


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU())
        self.pool = nn.MaxPool2d(2)
        self.a, self.b = (nn.Conv2d(8, 8, 3, padding=1) for _ in range(2))
        self.head = nn.Linear(128, 12)
        for layer in (self.a, self.b):
            nn.init.kaiming_normal_(layer.weight)

    def forward(self, x):
        x = self.pool(self.stem(x))
        return self.head((self.b(self.a(x).relu()) + x).relu().flatten(1))


def with_outlier(before, layer):
    """One huge weight, on an input that is always zero."""
    before.weight.data[0], before.bias.data[0] = 0, 0
    layer.weight.data[(1, *[0] * (layer.weight.ndim - 1))] = 90


@pytest.mark.parametrize(
    ("form", "flat"), [("QDQ", False), ("QDQ", True), ("QOperator", False), ("dynamic", True)]
)
def test_the_layer_that_an_outlier_ruins_is_named_and_a_sound_file_is_not_blamed(
    form, flat, tmp_path
):
    model, x = Residual().eval(), torch.randn(4, 3, 8, 8)
    path = saved(model, x, tmp_path, flat)
    diff = ts.compare(model if flat else path, quantised(path, x, form), x)
    assert (diff.first, diff.notes) == (None, [])
    assert set(diff.table.rtol) == {0.1}
    assert 0 < diff.table.new_error.max() < 0.03

    with_outlier(model.a, model.b)
    path = saved(model, x, tmp_path, flat)
    small = quantised(path, x, form)
    node = [x.name for x in onnx.load(path).graph.node if x.op_type == "Conv"][2]
    for reference in (path, model):
        diff = ts.compare(reference, small, x)
        assert diff.first.candidate.startswith(node)
        assert diff.first.module == ("" if flat and reference is path else "b")
        assert "An outlier sets the uint8 scale" in diff.first.cause
        assert "90 at [1, 0, 0, 0]" in diff.first.cause
        assert list(diff.table.status).count("new") == 1
        assert diff.worst(1).candidate.item() == diff.first.candidate


@pytest.mark.parametrize("form", FORMS)
def test_harm_is_the_error_of_a_file_with_only_that_layer_quantised(form, tmp_path):
    model, x = mlp(), torch.randn(32, 16)
    with_outlier(model[2], model[4])
    path = saved(model, x, tmp_path)
    first = ts.compare(model, quantised(path, x, form), x).first
    only = ["/4/Gemm", "/4/Gemm_MatMul"]
    alone, exact = (
        output_of(quantised(path, x, form, nodes_to_quantize=only), x),
        output_of(path, x),
    )
    assert first.module == "4"
    assert first.harm == pytest.approx(np.linalg.norm(alone - exact) / np.linalg.norm(exact), 0.05)


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.faint, self.strong = (nn.Linear(16, 16) for _ in range(3))

    def forward(self, x):
        x = self.stem(x)
        return 0.02 * self.faint(x).tanh() + self.strong(x).tanh()


def test_the_headline_goes_by_harm_and_not_by_order_or_size(tmp_path):
    model, x = Branches(), torch.randn(32, 16)
    with_outlier(model.stem, model.faint)
    model.strong.weight.data[1, 0] = 40
    diff = ts.compare(model, quantised(saved(model, x, tmp_path), x, "dynamic"), x)
    worst = diff.worst().set_index("module")
    assert diff.first.module == worst.index[0] == "strong"
    assert worst.new_error["faint"] > worst.new_error["strong"]
    assert "they diverge at strong" in repr(diff)
    assert "That alone changes the output by" in repr(diff)


def test_a_harmful_layer_is_found_among_many_that_add_more_error():
    harms, runs = [0.01] * 300, []
    harms[271] = 0.5

    def harm_of(group):
        runs.append(group)
        return harm.Harm(float(np.linalg.norm([harms[x] for x in group])), False)

    found = harm.most_harmful(range(300), harm_of)
    assert found[271].error == 0.5
    assert len(runs) < 30


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.box, self.score = nn.Linear(8, 4), nn.Linear(8, 3)

    def forward(self, x):
        return torch.cat([self.box(x).sigmoid() * 500, self.score(x).sigmoid()], 1)


def test_joined_tensors_of_unlike_range(tmp_path):
    model, x = Detector(), torch.randn(32, 8)
    path = saved(model, x, tmp_path)
    for reference, form in ((path, "QOperator"), (model, "QDQ")):
        first = ts.compare(reference, quantised(path, x, form), x).first
        assert first.op in ("Concat", "cat")
        assert "unlike ranges and share one uint8 scale" in first.cause


@pytest.mark.parametrize(
    ("form", "factor", "said"), [("QDQ", 0.2, "are clipped"), ("QOperator", 60, "reach only")]
)
def test_calibration_on_other_data(form, factor, said, tmp_path):
    model, x = nn.Sequential(nn.Linear(16, 16), nn.Tanh()), torch.randn(32, 16)
    path = saved(model, x, tmp_path)
    first = ts.compare(model, quantised(path, factor * x, form), x).first
    assert first.module == "0"
    assert said in first.cause


class Outlying(nn.Module):
    """As in language models, one channel of a tensor is far larger than the rest."""

    def __init__(self):
        super().__init__()
        self.up, self.down, self.head = nn.Linear(16, 64), nn.Linear(64, 16), nn.Linear(16, 16)
        self.up.bias.data[5], self.down.weight.data[:, 5] = 300, 0

    def forward(self, x):
        return self.head(self.down(self.up(x)))


@pytest.mark.parametrize(
    ("form", "module"), [("QDQ", "up"), ("QOperator", "up"), ("dynamic", "down")]
)
def test_an_outlier_among_the_activations_is_charged_to_the_layer_that_rounds_it(
    form, module, tmp_path
):
    model, x = Outlying(), torch.randn(32, 16)
    diff = ts.compare(model, quantised(saved(model, x, tmp_path), x, form), x)
    assert list(diff.table[diff.table.status == "new"].module) == [module]
    assert diff.first.cause.startswith("An outlier sets the uint8 scale")
    assert ", 5]" in diff.first.cause


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.scores = nn.Linear(8, 8)
        self.register_buffer("mask", torch.full((8, 8), torch.finfo().min).triu(1))

    def forward(self, x):
        return (3 * self.scores(x) + self.mask).softmax(-1)


def test_a_mask_that_sets_the_scale(tmp_path):
    model, x = Masked(), torch.randn(8, 8)
    first = ts.compare(model, quantised(saved(model, x, tmp_path), x), x).first
    assert first.op == "add"
    assert first.cause.startswith("A mask of -3.4")


@pytest.mark.parametrize("form", ["QDQ", "dynamic"])
def test_kernels_that_overflow_are_reported_on_the_processors_where_they_do(form, tmp_path):
    model, x = nn.Sequential(nn.Linear(32, 8)), torch.rand(8, 32)
    model[0].weight.data.uniform_(0.7, 1)
    path = saved(model, x, tmp_path)
    small = quantised(path, x, form, weight_type=quantization.QuantType.QInt8)
    overflows = not np.allclose(output_of(small, x), output_of(path, x), rtol=0.05)
    first = ts.compare(path, small, x).first
    assert (first is not None) == overflows
    assert first is None or "int8 kernels overflow on this processor" in first.cause


def test_the_benchmark_ruins_the_layer_that_it_expects(tmp_path):
    model, x = Residual().eval(), torch.randn(4, 3, 8, 8)
    trials = list(ruined(model, x, saved(model, x, tmp_path), "static, flat", 2, seed=0))
    assert [trial.is_right for trial in trials] == [True, True]


def test_other_weights_are_not_put_down_to_rounding(tmp_path):
    model, x = mlp(), torch.randn(32, 16)
    other = copy.deepcopy(model)
    other[4].weight.data = other[4].weight.data.flip(0)
    first = ts.compare(model, quantised(saved(other, x, tmp_path), x), x).first
    assert first.module == "4"
    assert first.cause.startswith("`4.weight` differs")


def halved(path, **options):
    result = path.with_stem("half")
    onnx.save(convert_float_to_float16(onnx.load(path), keep_io_types=True, **options), result)
    return result


class Root(nn.Module):
    def __init__(self, gain):
        super().__init__()
        self.first, self.large, self.last = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 8)
        self.large.weight.data *= gain

    def forward(self, x):
        return self.last(self.large(self.first(x)).abs().sqrt())


@pytest.mark.parametrize("flat", [False, True])
def test_a_cast_that_overflows_after_a_node_that_was_kept_in_float32(flat, tmp_path):
    x = torch.randn(16, 8)
    for gain in (1, 1e6):
        path = saved(Root(gain), x, tmp_path, flat)
        kept = [x.name for x in onnx.load(path).graph.node][1:2]
        diff = ts.compare(path, halved(path, node_block_list=kept), x)
        if gain == 1:
            assert diff.first is None
    assert "to float16 overflows" in diff.first.cause
    is_hidden = diff.table.status.iloc[-1] == "ok"
    assert any("does not reach the `optimised output`" in x for x in diff.notes) == is_hidden
    assert list(diff.table.status).count("new") == 1


def test_float16_noise_under_an_offset_agrees_and_an_element_that_is_far_off_does_not():
    logits = -8 + 2 * torch.linspace(-1.7, 1.7, 1000)

    def with_error(largest):
        error = 0.025 * (-1) ** torch.arange(1000)
        error[500] = largest
        return ts.compare(lambda x: x * 1, lambda x: (x + error).half() * 1, logits)

    with_error(0.1).assert_close()
    with pytest.raises(AssertionError):
        with_error(0.25).assert_close()


def test_tails_get_no_room_from_the_offset_and_a_shifted_row_gets_none():
    logits = (-100 + 2 * torch.linspace(-1.7, 1.7, 400)).repeat(50, 1)

    def agrees(place, by):
        error = torch.zeros_like(logits)
        error[place] = by
        return (
            ts.compare(lambda x: x * 1, lambda x: (x + error).bfloat16() * 1, logits).first is None
        )

    assert agrees((0, 200), 1)
    assert not agrees((0, 200), 3)
    assert not agrees(0, 4)


def test_an_output_whose_offset_leaves_one_level_for_all_its_values(tmp_path):
    model, x = mlp()[:3], torch.randn(32, 16)
    model[2].bias.data += 3000
    path = saved(model, x, tmp_path)
    first = ts.compare(model, quantised(path, x), x).first
    assert (first.module, first.cause[:44]) == ("2", "An offset sets the uint8 scale of its output")
    assert ts.compare(model, quantised(path, x, "dynamic"), x).first is None

    onnx.save(convert_float_to_float16(onnx.load(path), keep_io_types=True), path)
    diff = ts.compare(model, path, x)
    assert list(diff.table[diff.table.status == "new"].module) == ["2"]
    assert "float16 has a step of 2" in diff.first.cause


def test_outputs_of_ever_smaller_units_whose_weights_round_to_zero(tmp_path):
    model, x = nn.Sequential(nn.Linear(16, 6, bias=False)), torch.randn(32, 16)
    model[0].weight.data *= 0.25 ** torch.arange(6)[:, None]
    path = saved(model, x, tmp_path)
    diff = ts.compare(model, quantised(path, x, "dynamic"), x)
    assert diff.first.module == "0"
    assert "the values at 4 to 5" in str(diff)
    fine = quantised(path, x, "dynamic", per_channel=True)
    assert ts.compare(model, fine, x).first is None


class Angles(nn.Module):
    def __init__(self):
        super().__init__()
        self.rates, self.head = torch.logspace(0, -2, 16), nn.Linear(16, 4)

    def forward(self, positions):
        return self.head((positions * self.rates).sin())


def test_angles_that_are_too_large_for_float16(tmp_path):
    model, x = Angles(), torch.arange(3000.0, 3032)[:, None]
    path = saved(model, x, tmp_path)
    onnx.save(convert_float_to_float16(onnx.load(path), keep_io_types=True), path)
    diff = ts.compare(model, path, x)
    assert diff.first.cause == "Its input reaches 3031, and there float16 has a step of 2."
    statuses = diff.table.set_index("op").status
    assert list(statuses[["sin", "linear", "optimised output"]]) == ["new", *["inherited"] * 2]
    assert ">harm<" in diff._repr_html_()
    assert ">harm<" not in ts.compare(model, model, x)._repr_html_()


def test_a_bias_that_int32_cannot_hold(tmp_path):
    model, x = mlp()[:1], torch.randn(32, 16)
    model[0].weight.data[3] *= 1e-9
    model[0].bias.data[3] = 30
    small = quantised(saved(model, x, tmp_path), x, "QOperator", per_channel=True)
    assert ts.compare(model, small, x).first.cause == "`0.bias` differs, by up to 30."


def test_a_weight_that_the_converter_clipped(tmp_path):
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)), torch.randn(4, 8) / 100
    model[0].bias.data *= 0
    model[1].weight.data[0, 0] = 1e6
    first = ts.compare(model, halved(saved(model, x, tmp_path)), x).first
    assert first.module == "1"
    assert "is clipped at" in first.cause


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down, self.norm = nn.Linear(16, 32), nn.Linear(32, 16), nn.LayerNorm(16)

    def forward(self, x):
        return self.norm(self.down(nn.functional.gelu(self.up(x))) + x)


def test_a_fused_file_agrees_and_its_ruined_layer_is_named_once_quantised(tmp_path):
    model, x = nn.Sequential(nn.Linear(16, 16), Block(), Block()).eval(), torch.randn(2, 6, 16)
    with_outlier(model[2].up, model[2].down)
    path = exported(model, (x,), tmp_path / "m.onnx", opset_version=17)
    fused = optimize_model(str(path), "bert", num_heads=2, hidden_size=16, opt_level=0)
    assert {"BiasGelu", "SkipLayerNormalization"} <= {x.op_type for x in fused.nodes()}
    fused.save_model_to_file(str(merged := tmp_path / "fused.onnx"))
    floats = {"DefaultTensorType": onnx.TensorProto.FLOAT}
    small = quantised(merged, x, "dynamic", extra_options=floats)
    for reference in (path, model):
        assert set(ts.compare(reference, merged, x).table.status) == {"ok"}
        assert ts.compare(reference, small, x).first.module == "2.down"
