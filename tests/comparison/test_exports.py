"""Exports on inputs other than their example: what they froze, and what only looks frozen."""

import inspect
import linecache
import math
import sys
import warnings

import numpy as np
import pytest
import torch
from torch import nn

import tensorscope as ts
from tensorscope.api.comparison import result_of
from tensorscope.comparison.exports.other_sizes import dimensions, resized
from tensorscope.comparison.exports.other_values import other_values
from tests.comparison.models import exported

AXES = {0: "batch", 1: "time"}


def around(forward):
    """A module with a layer `fc`, whose forward is this function."""
    module = type("Around", (nn.Module,), {"forward": forward})()
    module.fc = nn.Linear(4, 4)
    return module.eval()


def traced_file(model, args, folder, dynamic=True):
    names = list(inspect.signature(model.forward).parameters)[: len(args)]
    axes = {x: dict(list(AXES.items())[: y.ndim]) for x, y in zip(names, args, strict=True)}
    options = {"input_names": names, "dynamic_axes": axes if dynamic else None}
    return exported(model, args, folder / "m.onnx", **options)


def traced_script(model, args, folder):
    with warnings.catch_warnings(action="ignore"):
        return torch.jit.trace(model, args)


def claim(diff):
    return result_of(diff).verdict.headline


def is_at_marked_line(diff):
    return "# frozen" in linecache.getline(diff.first.file, diff.first.line)


@pytest.fixture
def x():
    return torch.rand(2, 5, 4) + 0.5


def rescale(self, x):
    if x.max() > 2:  # frozen
        x = x / 255
    return self.fc(x)


def normalise(self, x):
    peak = x.abs().max().item()  # frozen
    return self.fc(x / (peak + 1))


def through_numpy(self, x):
    window = np.tanh(x.numpy())  # frozen
    return self.fc(x * torch.from_numpy(window))


def restacked(self, x):
    ends = torch.tensor([x.min(), x.max()])  # frozen
    return self.fc(x) * ends.sum()


def detached(self, x):
    scale = x.data  # frozen
    return self.fc(x) * scale.mean()


def halve(self, x):
    while x.norm() > 3:  # frozen
        x = x / 2
    return self.fc(x)


def detections(self, x):
    found = x[x[..., 0] > 0]
    if len(found) == 0:  # frozen
        return x.new_ones(4)
    return self.fc(found).sum(0)


def per_sample(self, x):
    count = len(x)  # frozen
    return self.fc(x) / count


def fold(self, x):
    length = int(x.shape[1])  # frozen
    return self.fc(x).view(x.shape[0], length, 2, 2)


def recur(self, x):
    _, length, _ = x.shape
    state = x[:, 0]
    for step in range(length):  # frozen
        state = self.fc(state + x[:, step])
    return state


def damp_if_long(self, x):
    batch, length, _ = x.shape
    if length > 8:  # frozen
        x = x / 2
    return self.fc(x).view(batch, length, 2, 2)


def root_of_length(self, x):
    batch, length, _ = x.shape
    total = self.fc(x).view(batch, length, 2, 2).sum(1)
    return total / math.sqrt(length)  # frozen


def truncate(self, x):
    kept = self.fc(x)[:, : min(x.shape[1], 6)]  # frozen
    return kept.sum(1)


def keep_recent(self, x):
    recent = x if x.size(1) <= 100 else x[:, -100:]  # frozen
    return self.fc(recent).sum(1)


def damp_if_many_frames(self, x):
    frames, rate = x[:, ::4].shape[1], 50
    if frames / rate > 1.5:  # frozen
        x = x / 2
    return self.fc(x)


def in_chunks(self, x):
    parts = []
    for start in range(0, x.size(1), 64):  # frozen
        parts.append(self.fc(x[:, start : start + 64]))
    return torch.cat(parts, 1)


def fill_gaps(self, x):
    if x.isnan().any():  # frozen
        x = x.nan_to_num()
    return self.fc(x)


def rescale_late(self, x):
    if x.max().item() > 200:  # frozen
        x = x / 255
    return self.fc(x)


OF_VALUES = [
    rescale,
    normalise,
    through_numpy,
    restacked,
    detached,
    halve,
    detections,
    fill_gaps,
    rescale_late,
]
OF_SIZES = [per_sample, fold, recur, damp_if_long, root_of_length, truncate]
OF_SIZES += [keep_recent, damp_if_many_frames, in_chunks]


@pytest.mark.parametrize(
    ("forward", "export"),
    [(x, traced_file) for x in (*OF_VALUES, *OF_SIZES)]
    + [(x, traced_script) for x in (rescale, fold)],
)
def test_what_an_export_froze_is_named_with_an_input_that_shows_it(forward, export, x, tmp_path):
    model = nn.Sequential(nn.Identity(), around(forward)).eval()
    file, tracing = export(model, (x,), tmp_path), sys.gettrace()
    diff = ts.compare(model, file, x)
    assert (diff.first.module, is_at_marked_line(diff)) == ("1", True)
    assert "on another input" in claim(diff)
    assert claim(diff).endswith("frozen at export")
    assert sys.gettrace() is tracing
    (other,), _ = diff.failing_input
    assert (other.shape == x.shape) == (forward in OF_VALUES)
    assert ts.compare(model, file, other, other_inputs=False).first is not None


@pytest.mark.parametrize(
    ("forward", "change"),
    [
        *((x, lambda x: 30 * x) for x in (rescale, normalise, through_numpy, halve)),
        *((x, lambda x: x.repeat(2, 2, 1)) for x in (per_sample, fold, recur)),
        (keep_recent, lambda x: x.repeat(1, 30, 1)),
    ],
)
def test_it_is_named_on_the_users_own_input_too(forward, change, x, tmp_path):
    model = around(forward)
    diff = ts.compare(model, traced_file(model, (x,), tmp_path), change(x))
    assert (is_at_marked_line(diff), diff.failing_input) == (True, None)
    assert "frozen at export" in diff.first.cause


def test_another_fault_after_a_read_is_not_called_frozen(x, tmp_path):
    model = around(normalise)
    path = traced_file(model, (x,), tmp_path)
    model.fc.weight.data += 1
    diff = ts.compare(model, path, x)
    assert (diff.first.module, "frozen" in str(diff)) == ("fc", False)


def test_either_side_may_be_the_file_and_arrays_stay_arrays(x, tmp_path):
    model = around(rescale)
    path = traced_file(model, (x,), tmp_path, dynamic=False)
    diff = ts.compare(path, model, x.numpy())
    assert is_at_marked_line(diff)
    np.testing.assert_allclose(diff.failing_input[0][0], 10 * x.numpy())
    assert "other" not in claim(ts.compare(model, path, x, other_inputs=False))
    with pytest.raises(ts.UsageError, match="True or False"):
        ts.compare(model, path, x, other_inputs=[x])


def test_a_mask_that_is_skipped_and_lengths_that_are_dropped(x, tmp_path):
    def skip_mask(self, x, mask):
        if not mask.all():  # frozen
            x = x * mask[..., None]
        return self.fc(x).sum(1) / mask.sum(1, keepdim=True)

    def cut(self, x, lengths, gain):
        return self.fc(x[:, : lengths.max().item()]).mean(1) * gain  # frozen

    model, mask = around(skip_mask), torch.ones(2, 5, dtype=torch.long)
    diff = ts.compare(model, traced_file(model, (x, mask), tmp_path), x, mask)
    assert is_at_marked_line(diff)
    assert diff.failing_input[0][1].tolist() == [[1, 1, 1, 1, 0]] * 2
    model, args = around(cut), (x, torch.tensor([5, 3]), torch.rand(4))
    diff = ts.compare(model, exported(model, args, tmp_path / "unnamed.onnx"), *args)
    assert (is_at_marked_line(diff), diff.failing_input[0][1].tolist()) == (True, [4, 3])


def test_an_id_that_the_model_looks_for_is_tried(tmp_path):
    def drop_padding(self, ids):
        vectors = self.fc(torch.eye(9)[ids][..., :4])
        if (ids == 1).any():  # frozen
            vectors = vectors * (ids != 1)[..., None]
        return vectors.sum(1)

    model, ids = around(drop_padding), torch.tensor([[5, 3, 8]])
    diff = ts.compare(model, traced_file(model, (ids,), tmp_path, dynamic=False), ids)
    assert (is_at_marked_line(diff), diff.failing_input[0][0].tolist()) == (True, [[5, 3, 1]])


def test_a_step_past_the_limit_that_it_is_compared_with_is_tried(x, tmp_path):
    def denoise(self, x, step):
        return x if step.item() > 900 else self.fc(x)  # frozen

    model, args = around(denoise), (x, torch.tensor(500))
    diff = ts.compare(model, traced_script(model, args, tmp_path), *args)
    assert (is_at_marked_line(diff), diff.failing_input[0][1].item()) == (True, 901)


def test_a_size_too_large_to_try_is_in_the_headline_unless_it_is_refused(x, tmp_path):
    def far(self, x):
        return self.fc(x / 2 if x.shape[1] > 10**9 else x)

    def limited(self, x):
        if x.shape[1] > 10**9:
            raise ValueError("Too long.")
        return self.fc(x)

    for forward in (far, limited):
        model = around(forward)
        diff = ts.compare(model, traced_file(model, (x,), tmp_path), x)
        assert (diff.first, "may be frozen" in claim(diff)) == (None, forward is far)


def test_a_fault_on_a_path_that_the_export_has_is_not_called_frozen(x, tmp_path):
    class Gate(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = nn.LayerNorm(4)

        def forward(self, x):
            if x.size(1) > 100:
                return self.norm(x).tanh()
            return x.relu()

    model = Gate().eval()
    with warnings.catch_warnings(action="ignore"):
        script = torch.jit.script(model)
    path = exported(script, (x,), tmp_path / "m.onnx", input_names=["x"], dynamic_axes={"x": AXES})
    model.norm.eps = 0.1
    diff = ts.compare(model, path, x)
    assert claim(diff) == "they diverge at norm on another input (x of shape (2, 101, 4))"


def guarded(self, x):
    if (x < 0).any():
        raise ValueError("Negative counts.")
    self.calls = getattr(self, "calls", 0) + 1
    return self.fc(x.log())


def stabilised(self, x):
    scores = self.fc(x)
    return (scores - scores.max().item()).softmax(-1)


def reads_weights(self, x):
    return self.fc(x) * self.fc.weight.max().item()


def may_not_end(self, x):
    probe = x.abs()
    while probe.sum() < 1:
        probe = probe * 2
    return self.fc(x).relu()


def ranks(self, x):
    return self.fc(x.round()).sum(-1).argsort(-1)


def saves_memory(self, x):
    if x.shape[1] > 64:
        return torch.cat([self.fc(part) for part in x.split(64, 1)], 1)
    return self.fc(x)


@pytest.mark.parametrize(
    "forward", [guarded, stabilised, reads_weights, may_not_end, ranks, saves_memory]
)
def test_a_healthy_export_agrees_and_says_what_was_tried(forward, x, tmp_path):
    model, x = around(forward), x * torch.arange(1, 6)[:, None] * 2
    path = traced_file(model, (x,), tmp_path)
    before = getattr(model, "calls", 0), torch.get_rng_state(), x.clone()
    diff = ts.compare(model, path, x)
    assert (diff.first, diff.failing_input) == (None, None)
    assert claim(diff).startswith("they agree, also on")
    assert "1, 3 and 4 for `batch`" in str(diff)
    assert "frozen" not in str(diff)
    assert getattr(model, "calls", 0) == before[0]
    assert all(map(torch.equal, before[1:], (torch.get_rng_state(), x)))


def test_a_trace_that_holds_numbers_as_tensors_agrees(x, tmp_path):
    def scaled(self, x):
        return self.fc(x) / math.sqrt(x.size(-1) * 0.5) * 2 ** x.shape[1]

    model = around(scaled)
    assert ts.compare(model, traced_script(model, (x,), tmp_path), x).first is None


def test_a_trace_is_not_tried_on_another_number_of_features(x, tmp_path):
    def scores(self, x):
        return x @ x.mT / math.sqrt(x.size(-1))

    model = around(scores)
    assert ts.compare(model, traced_script(model, (x,), tmp_path), x).first is None


def test_what_could_not_be_varied_is_in_the_headline(x, tmp_path):
    def rare(self, x):
        return self.fc(x + 1 if x.std() == 3.3 else x).reshape(-1, 20).relu()[:, :3] * x[:, 0, :3]

    model = around(rare)
    diff = ts.compare(model, traced_file(model, (x,), tmp_path), x)
    assert diff.first is None
    assert "time could not be varied" in claim(diff)
    assert claim(diff).endswith("may be frozen")


def test_a_fault_in_the_branch_that_the_example_does_not_take(x, tmp_path):
    class Gate(nn.Module):
        def __init__(self):
            super().__init__()
            self.yes, self.no = nn.Linear(4, 4), nn.Sequential(nn.LayerNorm(4), nn.Tanh())

        def forward(self, x):
            return self.yes(x).relu() if x.sum() > 0 else self.no(x)

    model = Gate().eval()
    with warnings.catch_warnings(action="ignore"):
        path = exported(torch.jit.script(model), (x,), tmp_path / "m.onnx")
    assert claim(ts.compare(model, path, x)).startswith("they agree, also on")
    model.no[0].eps = 0.1
    diff = ts.compare(model, path, x)
    assert claim(diff) == "they diverge at no.0 on another input (x negated)"
    assert "eps=0.1" in diff.first.cause


def test_a_file_with_dynamic_axes_is_tried_on_negative_numbers(x, tmp_path):
    def bucket(self, x):
        return self.fc(((8 * x).long() // 3).float())

    def roots(self, x):
        return self.fc(torch.where(x.sqrt() > 1, x, 0)), x.sqrt().amax(-1).nan_to_num()

    model = around(bucket)
    diff = ts.compare(model, traced_file(model, (x,), tmp_path), x)
    assert claim(diff) == "they diverge at floor_divide on another input (x negated)"
    model = around(roots)
    assert ts.compare(model, traced_file(model, (x,), tmp_path), x).first is None


def test_a_program_refuses_the_sizes_that_its_onnx_file_gets_wrong(x, tmp_path):
    model, shapes = around(damp_if_long), ({1: torch.export.Dim("time", max=8)},)
    program = torch.export.export(model, (x,), dynamic_shapes=shapes)
    diff = ts.compare(model, program, x)
    assert diff.first is None
    assert "2, 6 and 8 for axis 1 of `x`" in str(diff)
    assert is_at_marked_line(ts.compare(model, exported(program, (), tmp_path / "m.onnx", True), x))


def made_up(tensors, free):
    for dimension in dimensions(tensors, free):
        sizes = (1, *dimension.near_sizes(), dimension.far_size())
        variants = (resized(tensors, dimension, x) for x in sizes if x != dimension.size)
        yield from ({**tensors, **x.changes} for x in variants if x)
    yield from ({**tensors, **x.changes} for x in other_values(tensors, tensors))


@pytest.mark.parametrize("side", ["left", "right"])
def test_made_up_ids_masks_positions_and_lengths_go_together(side):
    mask = torch.tensor([[1, 1, 1, 1, 1, 1], [1, 1, 0, 0, 0, 0]])
    mask = mask.flip(1) if side == "left" else mask
    given = {"ids": torch.randint(3, 9, (2, 6)), "mask": mask, "n": mask.sum(1)}
    given |= {"pos": torch.arange(6).expand(2, 6), "causal": torch.ones(6, 6).tril().bool()}
    free = {(x, axis): f"{x}_{axis}" for x, y in given.items() for axis in range(y.ndim)}
    variants = list(made_up(given, free))
    assert len({x["ids"].shape for x in variants}) > 5
    for each in variants:
        ids, mask, length = each["ids"], each["mask"], each["ids"].shape[1]
        assert {*ids.flatten().tolist()} <= {*range(given["ids"].min(), given["ids"].max() + 1)}
        assert mask.shape == ids.shape
        assert mask.any(1).all()
        assert (mask.diff() * (1 if side == "left" else -1) >= 0).all()
        assert torch.equal(each["n"], mask.sum(1))
        assert torch.equal(each["pos"], torch.arange(length).expand_as(ids))
        assert torch.equal(each["causal"], torch.ones(length, length).tril().bool())


def test_a_mask_keeps_covering_the_cache_and_the_new_tokens():
    given = {"ids": torch.tensor([[7]]), "mask": torch.ones(1, 5), "past": torch.randn(1, 2, 4, 3)}
    free = {(x, 0): "batch" for x in given} | {("ids", 1): "new", ("mask", 1): "total"}
    variants = list(made_up(given, free | {("past", 2): "past"}))
    assert {x["past"].shape[2] for x in variants} > {2, 4, 5}
    for each in variants:
        batch, new = each["ids"].shape
        assert each["mask"].shape == (batch, new + each["past"].shape[2])


def test_a_number_that_torch_itself_takes_from_a_tensor_is_varied():
    def rolled(x, shift):
        return (x.roll(shift) + 1).sin()

    x, shift = torch.arange(4.0), torch.tensor(1)
    diff = ts.compare(rolled, torch.jit.trace(rolled, (x, shift)), x, shift)
    assert diff.first.op == "roll"
    assert diff.failing_input[0][1] != shift
