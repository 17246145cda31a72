import threading

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence

import tensorscope as ts
from tensorscope.loading.placement import parse_device, parse_dtype, placed_inputs
from tensorscope.tracing.statistics import is_readable

META = torch.device("meta")


@pytest.fixture
def gpus(monkeypatch):
    """Sets how many CUDA devices torch reports. The last is the current one."""

    def pretend(count):
        kind = torch.device("cuda") if count else None
        monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: kind)
        monkeypatch.setattr(torch.accelerator, "device_count", lambda: count)
        monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: count - 1)

    return pretend


@pytest.mark.parametrize(
    ("count", "typed", "expected"),
    [
        (0, "auto", "cpu"),
        (0, " CPU ", "cpu"),
        (0, "cpu:0", "cpu"),
        (0, META, "meta"),
        (2, "auto", "cuda:1"),
        (2, "GPU", "cuda:1"),
        (2, "cuda: 0", "cuda:0"),
        (2, 0, "cuda:0"),
    ],
)
def test_devices_are_read_as_people_type_them(gpus, count, typed, expected):
    gpus(count)
    assert parse_device(typed) == torch.device(expected)


@pytest.mark.parametrize(
    ("count", "typed", "message"),
    [
        (0, "cuda", "CUDA is not available.*Use device='cpu'"),
        (0, "GPU", "CUDA is not available"),
        (2, "mps", "MPS is not available"),
        (2, "cuda:2", "no cuda:2: this machine has 2 devices"),
        (2, "cdua", "'cdua' is not a device. Use 'cpu'"),
        (2, -1, "-1 is not a device"),
    ],
)
def test_a_device_that_is_not_there_is_refused(gpus, count, typed, message):
    gpus(count)
    with pytest.raises(ts.LoadError, match=message):
        ts.load(nn.Identity(), device=typed)


def test_dtypes_are_read_as_people_type_them():
    typed = ["BF16", "half", "torch.float64", torch.float32]
    expected = [torch.bfloat16, torch.float16, torch.float64, torch.float32]
    assert [parse_dtype(x) for x in typed] == expected
    with pytest.raises(ts.LoadError, match=r"not torch\.int8"):
        parse_dtype(torch.int8)


@pytest.mark.parametrize("options", [{"device": "meta"}, {"dtype": torch.float64}])
def test_a_copy_moves_and_keeps_its_ties(options):
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3))
    model[2].weight = model[0].weight
    model[2].bias.requires_grad_(False)
    model.left_by_forward = model[0].weight * 2
    twin = ts.load(model, **options).model
    expected = torch.empty(0, **options)
    for tensor in (*twin.parameters(), twin[1].running_mean):
        assert (tensor.device, tensor.dtype) == (expected.device, expected.dtype)
    assert twin[2].weight is twin[0].weight
    assert (twin[0].bias.requires_grad, twin[2].bias.requires_grad) == (True, False)
    assert twin[1].num_batches_tracked.dtype == torch.int64
    assert {(x.device.type, x.dtype) for x in model.parameters()} == {("cpu", torch.float32)}


def test_a_copy_shares_no_memory_with_the_users_model():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2).double())
    twin = ts.load(model, dtype="float64").model
    assert torch.equal(twin[1].weight, model[1].weight)
    assert twin[1].weight.data_ptr() != model[1].weight.data_ptr()


def test_a_recurrent_copy_uses_its_own_weights():
    model, x = nn.LSTM(3, 2), torch.randn(4, 3)
    output, _ = ts.load(model, dtype="float64").run(x).output
    assert torch.equal(output, model.double()(x.double())[0])


def test_a_complex_weight_is_not_cast():
    model = nn.ParameterList([torch.ones(1), torch.ones(1, dtype=torch.complex64)])
    twin = ts.load(model, dtype="float16").model
    assert [x.dtype for x in twin] == [torch.float16, torch.complex64]


def test_a_model_that_cannot_move_says_why():
    with pytest.raises(ts.LoadError, match="meta device, with no values to move to cpu"):
        ts.load(nn.Linear(1, 1, device="meta"), device="cpu")
    model = nn.Linear(1, 1)
    model.lock = threading.Lock()
    with pytest.raises(ts.LoadError, match=r"could not be copied.*Move it yourself"):
        ts.load(model, dtype="half")


def freed(tensor):
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize("options", [{"device": "meta"}, {"dtype": torch.float64}])
def test_freed_tensors_stay_freed_in_a_copy(options):
    model = nn.Linear(2, 2)
    model.register_buffer("buffer", freed(torch.ones(100_000)))
    model.parameter = freed(nn.Parameter(torch.ones(100_000)))
    model.computed = freed(model.bias.repeat(50_000))
    model.listed = [freed(torch.ones(100_000))]
    twin, place = ts.load(model, **options).model, torch.empty(0, **options)
    moved = placed_inputs(model.buffer, place.device, place.dtype)
    # Kept out of the assertions, whose report would print the tensors.
    kinds = {(x.shape, x.device, x.dtype) for x in (twin.buffer, twin.parameter, moved)}
    copies = (twin.buffer, twin.parameter, twin.computed, twin.listed[0], moved)
    readable, kept = list(map(is_readable, copies)), model.listed[0].untyped_storage().nbytes()
    assert kinds == {((100_000,), place.device, place.dtype)}
    assert (readable, kept) == ([False] * 5, 0)
    assert twin(torch.ones(2, **options)).dtype == place.dtype


@pytest.mark.filterwarnings("ignore:.*torch.jit.*:DeprecationWarning")
def test_a_model_that_is_copied_by_saving_it_cannot_have_freed_tensors():
    model = nn.Linear(300, 300)
    sources = torch.jit.script(model), torch.export.export(model, (torch.ones(300),))
    freed(model.weight)
    for source in sources:
        with pytest.raises(ts.LoadError, match="storage was freed"):
            ts.load(source, dtype="float64")


def test_nested_and_keyword_inputs_follow():
    scope = ts.load(lambda *args, **kwargs: (args, kwargs), device="meta", dtype="half")
    x, batch = torch.ones(2), {"ids": [torch.arange(3)], "label": "cat"}
    (first, moved), keywords = scope.run(x, batch, again=x).output
    assert (first.device, first.dtype) == (META, torch.float16)
    assert keywords["again"] is first
    assert (moved["ids"][0].device, moved["ids"][0].dtype) == (META, torch.int64)
    assert moved["label"] == "cat"
    assert batch["ids"][0].is_cpu


def test_inputs_follow_a_model_that_the_user_moves_later():
    model = nn.Linear(2, 1)
    scope = ts.load(model)
    model.to("meta")
    assert scope.run(torch.ones(2)).output.device == META


def test_inputs_in_place_stay_the_same_objects():
    batch = {"x": [torch.ones(1)]}
    assert placed_inputs(batch, torch.device("cpu"), torch.float32) is batch


def test_any_numeric_array_becomes_a_tensor_of_its_own():
    backwards, words = np.arange(3, dtype=">f4")[::-1], np.array(["a"])
    tensor, same = placed_inputs((backwards, words), None, None)
    assert tensor.tolist() == [2, 1, 0]
    assert same is words
    array = np.zeros(1)
    ts.trace(lambda x: x.add_(1), array)
    assert array[0] == 0


def test_a_packed_sequence_keeps_its_sizes_on_the_cpu():
    packed = placed_inputs(pack_sequence([torch.ones(2, 3)]), META, torch.float64)
    assert (packed.data.device, packed.data.dtype) == (META, torch.float64)
    assert packed.batch_sizes.tolist() == [1, 1]
