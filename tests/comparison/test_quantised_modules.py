"""torch's own quantised modules, and weights that are subclasses, as torchao's are."""

import copy

import pytest
import torch
from torch import nn
from torch.ao import quantization
from torch.ao.quantization import quantize_fx

import tensorscope as ts
from tests.comparison.test_quantised import Outlying, mlp, with_outlier

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")


def static(model, x, *fused):
    model = quantization.fuse_modules(model, list(fused)) if fused else copy.deepcopy(model)
    observer = quantization.MinMaxObserver.with_args(reduce_range=True)
    model.qconfig = quantization.QConfig(observer, quantization.default_weight_observer)
    observed = quantization.prepare(model)
    observed(x)
    return quantization.convert(observed)


def stubbed(*layers):
    return nn.Sequential(quantization.QuantStub(), *layers, quantization.DeQuantStub()).eval()


def test_dynamic_modules():
    model, x = mlp(), torch.randn(32, 16)
    diff = ts.compare(model, quantization.quantize_dynamic(model), x)
    assert (diff.first, diff.notes) == (None, [])
    with_outlier(model[2], model[4])
    first = ts.compare(model, quantization.quantize_dynamic(model), x).first
    assert first.module == "4"
    assert first.cause.startswith("An outlier sets the int8 scale of `4.weight`")


def test_a_dynamic_lstm_gets_the_tolerance_of_int8():
    model, x = nn.Sequential(nn.LSTM(8, 8)).eval(), torch.randn(5, 2, 8)
    diff = ts.compare(model, quantization.quantize_dynamic(model), x)
    assert diff.first is None
    assert diff.table.rtol.iloc[-1] == 0.1


def test_traces_get_the_tolerance_of_int8():
    model, x = stubbed(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 16)), torch.randn(32, 16)
    for small in (quantization.quantize_dynamic(model), static(model, x)):
        diff = ts.compare(ts.trace(model, x), ts.trace(small, x))
        assert (diff.first, diff.table.rtol.iloc[-1]) == (None, 0.1)


def test_static_modules_with_fused_norms_and_relus():
    layers = [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 1), nn.ReLU()]
    model = stubbed(*layers, nn.Conv2d(8, 8, 1), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(72, 8))
    x, fused = torch.randn(4, 3, 8, 8), (["1", "2", "3"], ["4", "5"])
    diff = ts.compare(model, static(model, x, *fused), x)
    assert (diff.first, diff.notes) == (None, [])
    with_outlier(model[4], model[6])
    diff = ts.compare(model, static(model, x, *fused), x)
    assert list(diff.table[diff.table.status == "new"].module) == ["6"]


def test_a_coarse_output_is_not_charged_to_the_next_layer_too():
    model, x = stubbed(Outlying()), torch.randn(32, 16)
    diff = ts.compare(model, static(model, x), x)
    worst = diff.worst().set_index("module")
    assert diff.first.module == "1.up"
    assert "An outlier sets the uint8 scale of its output" in diff.first.cause
    assert worst.harm.iloc[1] < worst.harm["1.up"] / 5


def test_scales_that_were_never_calibrated_or_for_smaller_inputs():
    model, x = stubbed(nn.Linear(16, 16)), torch.randn(32, 16)
    model.qconfig = quantization.default_qconfig
    diff = ts.compare(model, quantization.convert(quantization.prepare(model)), x)
    assert "is made for values up to 255" in diff.first.cause
    assert list(diff.table[diff.table.status == "new"].module) == ["0", "1"]
    rows = ts.compare(model, static(model, x / 8), x).table.set_index("module")
    assert "was calibrated for values" in rows.cause["1"]
    assert rows.status["2"] == "inherited"


def test_a_graph_has_no_mode_but_that_of_its_ops():
    """One from `convert_pt2e` has `training` set, and refuses `eval()`."""
    model, x = nn.Linear(4, 4).eval(), torch.randn(2, 4)
    graph = torch.fx.GraphModule(model, torch.fx.symbolic_trace(model).graph).train()
    assert ts.compare(model, graph, x).notes == []


@pytest.mark.parametrize("convert", [quantize_fx.convert_to_reference_fx, None])
def test_graphs_that_simulate_quantisation(convert):
    """Those of `convert_pt2e` are like the first, and models in training like the second."""

    def simulated(model):
        config = quantization.default_qconfig if convert else quantization.default_qat_qconfig
        prepare = quantize_fx.prepare_fx if convert else quantize_fx.prepare_qat_fx
        mapping = quantization.QConfigMapping().set_global(config)
        observed = prepare(copy.deepcopy(model).train(not convert), mapping, (x,)).eval()
        observed(x)
        return convert(observed) if convert else observed.apply(quantization.disable_observer)

    model, x = mlp(), torch.randn(32, 16)
    assert ts.compare(model, simulated(model), x).first is None
    with_outlier(model[2], model[4])
    first = ts.compare(model, simulated(model), x).first
    assert first.module == "4"
    assert first.cause.startswith("An outlier sets the int8 scale of `4.weight`")


def test_a_quantised_embedding():
    model = nn.Sequential(nn.Embedding(20, 16), nn.Linear(16, 4)).eval()
    config = {nn.Embedding: quantization.float_qparams_weight_only_qconfig}
    diff = ts.compare(model, quantization.quantize_dynamic(model, config), torch.arange(10))
    assert (diff.first, diff.notes, diff.worst(1).module.item()) == (None, [], "0")


class Int8Weight(torch.Tensor):
    """Like torchao's, it looks like a float tensor and has hardly any ops."""

    def __new__(cls, qdata, scale):
        return cls._make_wrapper_subclass(cls, qdata.shape, dtype=scale.dtype)

    def __init__(self, qdata, scale):
        self.qdata, self.scale = qdata, scale

    def __tensor_flatten__(self):
        return ["qdata", "scale"], None

    def dequantize(self):
        return self.qdata * self.scale

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func is nn.functional.linear:
            return func(args[0], args[1].dequantize(), *args[2:])
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        if func is torch.ops.aten.detach.default:
            return cls(args[0].qdata, args[0].scale)
        raise NotImplementedError(func)


def weight_only(model):
    model = copy.deepcopy(model)
    for layer in model[::2]:
        scale = layer.weight.detach().abs().max() / 127
        codes = (layer.weight.detach() / scale).round().to(torch.int8)
        layer.weight = nn.Parameter(Int8Weight(codes, scale), requires_grad=False)
    return model


def test_weights_that_are_subclasses():
    model, x = mlp(), torch.randn(32, 16)
    for sides in ((model, weight_only(model)), (weight_only(model), model)):
        diff = ts.compare(*sides, x)
        assert (diff.first, diff.notes) == (None, [])
    with_outlier(model[2], model[4])
    first = ts.compare(model, weight_only(model), x).first
    assert first.module == "4"
    assert "`4.weight`: it is 90 at [1, 0]" in first.cause
