"""Each private torch API does what we rely on. When a new torch breaks one, this says which."""

import sys

import pytest
import torch
from torch import nn
from torch.overrides import BaseTorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

from tensorscope.torch_compat import internals
from tests.zoo import witnessed


def test_no_torch_function_hides_ops_from_a_mode():
    def work(x):
        with internals.no_torch_function():
            x = x.sin()
        return x.cos()

    assert len(witnessed(work, torch.ones(1))) == 1


def test_unobserved_hides_ops_from_autocast_and_dispatch_modes():
    x = torch.ones(2, 2)
    with FlopCounterMode(display=False) as counter, torch.autocast("cpu"), internals.unobserved():
        assert (x @ x).dtype == torch.float32
    assert counter.get_total_flops() == 0


def test_autograd_numbers_its_nodes_in_order():
    x, first = torch.ones(1, requires_grad=True), internals.next_autograd_number()
    assert internals.autograd_number(x.sin().grad_fn) == first
    assert internals.next_autograd_number() == first + 1


def test_a_module_calls_frame_has_its_arguments():
    layer = nn.Linear(2, 2)
    with pytest.raises(TypeError) as raised:
        layer("text", key=1)
    frames = [x.frame.raw for x in raised.traceback]
    assert [*filter(None, map(internals.module_call_in, frames))] == [
        (layer, ("text",), {"key": 1})
    ]


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_views_share_a_storage_key_and_a_base(device):
    x, other = torch.ones(4, device=device), torch.ones(4, device=device)
    assert internals.storage_key(x[2:]) == internals.storage_key(x) != internals.storage_key(other)
    assert internals.view_base(x[2:]) is x


def test_versions_count_writes_and_can_be_put_back():
    x = torch.ones(1).add_(1).add_(1)
    assert internals.version(x) == 2
    internals.set_version(x, 1)
    assert internals.version(x) == 1
    with torch.inference_mode():
        assert internals.version(torch.ones(1).add_(1)) == 0


def test_a_schema_names_the_arguments_that_it_writes():
    assert internals.written_arguments(torch.ops.aten.add.out) == ((3, "out"),)
    assert internals.written_arguments(torch.add) == ()


def test_cond_is_told_from_its_namesake():
    assert internals.is_higher_order(torch.ops.higher_order.cond)
    assert not internals.is_higher_order(torch.linalg.cond)


def test_norms_are_summed_in_the_dtype_that_is_asked_for():
    tensors = [torch.tensor([3.0, 4.0]).half(), torch.full((4,), 6e4).half()]
    assert [x.item() for x in internals.norms(tensors, torch.float32)] == [5, 12e4]


def test_a_modules_own_members():
    model = nn.Sequential(norm := nn.BatchNorm1d(2))
    assert internals.own_children(model) == {"0": norm}
    assert internals.own_parameters(norm) == dict(norm.named_parameters())
    assert internals.own_buffers(norm) == dict(norm.named_buffers())


def test_each_way_of_compiling_is_recognised(monkeypatch):
    layer = nn.Tanh()
    assert internals.is_compiled(torch.compile(layer, backend="eager"))
    assert internals.is_compiled(torch.compile(lambda x: x, backend="eager"))
    assert not internals.is_compiled(layer)
    layer.compile(backend="eager")
    assert (internals.is_compiled(layer), internals.has_compiler()) == (True, True)
    with monkeypatch.context() as patch:
        patch.delitem(sys.modules, "torch._dynamo")
        assert not internals.has_compiler()


def test_the_saved_tensor_hooks_in_force():
    assert internals.saved_tensor_hooks() is None
    with torch.autograd.graph.saved_tensors_hooks(torch.detach, torch.clone):
        assert internals.saved_tensor_hooks() == (torch.detach, torch.clone)


@pytest.mark.parametrize(
    ("kind", "read", "write"),
    [
        (BaseTorchFunctionMode, internals.function_modes, internals.set_function_modes),
        (internals.SurfaceAtenOps, internals.dispatch_modes, internals.set_dispatch_modes),
    ],
)
def test_a_stack_of_modes_can_be_read_and_replaced(kind, read, write):
    with kind() as outer, kind() as inner:
        assert read() == [outer, inner]
        write([inner])
        alone = read()
        write([outer, inner])
    assert (alone, read()) == ([inner], [])


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_torchscript_ops_surface_to_a_function_mode():
    script, x = torch.jit.script(nn.Tanh()), torch.ones(1)

    def surfaced():
        with internals.SurfaceAtenOps():
            return script(x)

    assert len(witnessed(surfaced)) == 1
