import warnings
import zipfile

import pytest
import torch

import tensorscope as ts
from tensorscope.record.file import arrays
from tests.saved.sameness import reopened

QUANTIZED = {torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4}
DTYPES = {x for x in vars(torch).values() if isinstance(x, torch.dtype)} - QUANTIZED


def keeping(*tensors, budget="2GiB"):
    scope = ts.load(lambda: [ts.tap("kept", tensor) for tensor in tensors] and None, stats=False)
    scope.hook("kept")
    scope.budget = budget
    return scope.run()


def bytes_of(tensor):
    return tensor.reshape(-1).contiguous().view(torch.uint8).tolist()


def can_be_kept(dtype):
    try:
        torch.zeros(32, dtype=torch.uint8).view(dtype).clone()
    except RuntimeError:
        return False
    return True


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_every_dtype_comes_back_bit_for_bit(tmp_path):
    noise = torch.randint(256, (3, 32), dtype=torch.uint8)
    tensors = [noise.view(dtype) for dtype in DTYPES - {torch.bool} if can_be_kept(dtype)]
    tensors.append(noise > 99)
    assert len(tensors) > 20
    opened = reopened(keeping(*tensors), tmp_path).tensors.all("kept")
    for ours, theirs in zip(opened, tensors, strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        assert bytes_of(ours) == bytes_of(theirs)


def test_every_layout_comes_back(tmp_path, monkeypatch):
    monkeypatch.setattr(arrays, "_CHUNK", 7)
    x = torch.randn(4, 6).relu()
    scales, zeros = torch.rand(4) + 0.1, torch.arange(4)
    with warnings.catch_warnings(action="ignore"):  # several are in beta, or on their way out
        tensors = [
            *(x.T, x[1, 2], x[:0], x[:1, 3], x[0].expand(3, 6), torch.complex(x, x).conj()),
            *(x.to_sparse(), x.to_sparse_csr(), x.to_sparse_csc(), x.to_sparse_bsr((2, 2))),
            x.to_sparse_bsc((2, 2)),
            torch.quantize_per_tensor(x, 1e-8, 3, torch.qint32),
            torch.quantize_per_channel(x, scales, zeros, 0, torch.quint8),
            x.to("meta"),
        ]
        ragged = [
            torch.nested.nested_tensor([x, x[:2]], layout=y) for y in (x.layout, torch.jagged)
        ]
        opened = reopened(keeping(*tensors, *ragged), tmp_path).tensors.all("kept")
    for ours, theirs in zip(opened, tensors, strict=False):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    for ours, theirs in zip(opened[len(tensors) :], ragged, strict=True):
        assert ours.layout == theirs.layout
        torch.testing.assert_close(ours.unbind(), theirs.unbind(), rtol=0, atol=0)


def test_names_sides_and_calls_are_as_they_were(tmp_path):
    layer = torch.nn.LSTMCell(2, 2)
    scope = ts.load(lambda x: layer(layer(x)[0])[0].sum())
    for side in ("input", "output", "grad"):
        scope.hook("layer", on=side, every=True)
    trace = scope.run(torch.ones(1, 2)).backward()
    opened = reopened(trace, tmp_path)
    assert {"layer", "layer[1]", "layer@input", "layer@grad"} <= set(opened.tensors)
    for name in trace.tensors:
        torch.testing.assert_close(opened.tensors.all(name), trace.tensors.all(name))


def test_a_tensor_that_passed_the_budget_is_still_said_to(tmp_path):
    with pytest.warns(ts.TensorscopeWarning, match="budget"):
        trace = keeping(torch.ones(999), budget=100)
    with pytest.raises(KeyError, match="budget of 100 B"):
        reopened(trace, tmp_path).tensors["kept"]


def test_a_tensor_whose_elements_cannot_be_read_is_reported(tmp_path):
    from torch.testing._internal.two_tensor import TwoTensor

    trace = keeping(TwoTensor(torch.ones(2), torch.ones(2)))
    with pytest.warns(ts.TensorscopeWarning, match=":kept could not be saved"):
        opened = reopened(trace, tmp_path)
    assert "could not be saved" in opened.notes[-1]


def test_a_tensor_is_read_only_when_it_is_asked_for(tmp_path, monkeypatch):
    path, members = keeping(torch.ones(3), torch.zeros(3)).save(tmp_path / "run.tscope"), []
    original = zipfile.ZipFile.open
    monkeypatch.setattr(
        zipfile.ZipFile,
        "open",
        lambda zip, name, *a: members.append(name) or original(zip, name, *a),
    )
    opened = ts.open(path)
    assert "(3,)" in opened._repr_html_()
    assert ("kept" in opened.tensors, len(opened.tensors)) == (True, 1)
    assert members == ["tensorscope.json", "tables.json"]
    assert opened.tensors["kept"].equal(torch.zeros(3))
    assert members[2:] == ["arrays/1"]


def test_an_open_trace_outlives_its_file(tmp_path):
    opened = reopened(keeping(torch.ones(3)), tmp_path)
    keeping(torch.zeros(5)).save(tmp_path / "run.tscope").unlink()
    assert opened.tensors["kept"].equal(torch.ones(3))
