"""An element is followed by its position, so an equal one elsewhere is not blamed."""

import itertools

import pytest
import torch
import torch.nn.functional as F

import tensorscope as ts
from tensorscope.api.trace import run_of
from tensorscope.checks.lineage.positions import source_of
from tests.checks.causes.bug import verdict

MOVES = [
    lambda a, b: torch.cat([a, b[:0], b], 0),
    lambda a, b: torch.concatenate([b, a], axis=-1),
    lambda a, b: torch.stack([a, b], -2),
    lambda a, b: torch.hstack([a, torch.dstack([b[..., :1], a[..., 1:]])]),
    lambda a, b: a.permute(2, 0, 1),
    lambda a, b: a.mT.reshape(4, -1),
    lambda a, b: a[1, ::2, None, -3:],
    lambda a, b: a.unbind(1)[2],
    lambda a, b: a.split([1, 3], 2)[1],
    lambda a, b: a.narrow(1, 1, 2),
    lambda a, b: a.diagonal(1, 1, 2),
    lambda a, b: a[:1].expand(2, 2, 3, 4),
    lambda a, b: a.repeat(1, 2, 1),
    lambda a, b: F.pad(a, (1, -1, 0, 2), value=-1),
    lambda a, b: a[1, 2, 3],
]


@pytest.mark.parametrize("move", MOVES)
def test_each_element_is_found_where_torch_took_it_from(move):
    inputs = dict(zip("ab", torch.arange(48).view(2, 2, 3, 4), strict=True))
    trace = ts.trace(move, **inputs)
    record = run_of(trace).record
    for position in itertools.product(*map(range, trace.output.shape)):
        source = record.results[0], position
        while source and (step := record.producer(source[0])):
            source = source_of(step, *source)
        assert trace.output[position] == (inputs[source[0].name][source[1]] if source else -1)


@pytest.mark.parametrize("stats", [True, False])
@pytest.mark.parametrize(
    ("edges", "cause"), [([[1, 7], [0, 1]], "input"), ([[1, 2], [0, 7]], "arange")]
)
def test_an_index_is_blamed_on_the_operand_of_cat_that_it_was_in(edges, cause, stats):
    def gather(x, edges):
        source, _ = torch.cat([edges.clone(), torch.arange(9).repeat(2, 1)], 1).long()
        return x.index_select(0, source)

    trace = ts.load(gather, stats=stats).run(torch.ones(7, 2), torch.tensor(edges))
    assert verdict(trace) == f"index_select <- {cause}"
