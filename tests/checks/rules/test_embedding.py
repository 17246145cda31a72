import torch
from torch.nn import functional as F

from tensorscope.checks.operands import Values
from tests.checks.rules.mutation import SIZES, indices, mutated
from tests.checks.rules.oracle import agree, codes, draw_shape, violations


def test_embedding_agrees_with_torch_in_both_orders():
    def draw(rng):
        rows = rng.choice(SIZES)
        weight = torch.ones(mutated(rng, (rows, 2)))
        input = indices(rng, draw_shape(rng, sizes=SIZES), rows)
        if rng.random() < 0.4:
            return torch.embedding, (weight, input, -1)
        return F.embedding, (input, weight), {"padding_idx": rng.choice([None, None, -3, 0, 2])}

    agree(draw)


def test_embedding_bag_agrees_with_torch():
    def draw(rng):
        flat = rng.random() < 0.6
        input = indices(rng, (4,) if flat else (2, 2), 3)
        offsets = torch.tensor(rng.choice([[0], [0, 1], [0, 1], [0, 1, 1], [1, 2], [0, 9], [[0]]]))
        return (
            F.embedding_bag,
            (input, torch.ones(mutated(rng, (3, 2), rate=0.1))),
            {
                "offsets": offsets if flat == (rng.random() < 0.9) else None,
                "mode": rng.choice(["sum"] * 6 + ["mean", "max", "min"]),
                "per_sample_weights": rng.choice([None, torch.ones(mutated(rng, input.shape))]),
                "padding_idx": rng.choice([None] * 5 + [-1, 3]),
                "sparse": rng.random() < 0.2,
            },
        )

    agree(draw, rounds=600)


def test_an_id_past_the_vocabulary():
    ids = torch.zeros(3, 9, dtype=torch.int64)
    ids[1, 6], ids[2, 0] = 50, 52
    [found] = violations(F.embedding, ids, torch.ones(50, 8))
    assert found.details == (
        "`input` holds 50 at (1, 6) (the first of 2 such elements), "
        "but there are 50 rows in `weight`, so an index must be from 0 to 49."
    )
    assert found.hint.startswith("Check that the indices are numbered as")
    assert [type(suspect) for suspect in found.suspects] == [Values]


def test_a_larger_table_is_not_offered_for_a_negative_id():
    [found] = violations(F.embedding, torch.tensor([1, -100]), torch.ones(50, 8))
    assert found.hint.startswith("-100 marks labels")


def test_swapped_arguments_are_told_from_the_aten_order():
    ids, table = torch.zeros(2, 3).long(), torch.ones(50, 8)
    assert codes(F.embedding, table, ids, norm_type=2.0) == ["index-type"]


def test_float_ids():
    assert codes(F.embedding, torch.ones(2, 3), torch.ones(50, 8)) == ["index-type"]
