from math import inf, nan

import pytest
import torch
from torch import linalg

import tensorscope as ts
from tests.checks.rules.drawing import named
from tests.checks.rules.layer_cases import rarely
from tests.checks.rules.mutation import mutated
from tests.checks.rules.oracle import agree
from tests.checks.sketches import noise, verdicts, with_element

DTYPES = [torch.float32] * 12 + [torch.float64, torch.cfloat, torch.bfloat16, torch.int64]
LOW_RANK = torch.tensor([[1.0, 2, 3], [2, 4, 6], [3, 6, 9]])


def matrices(rng, batch, size, dtype, flaws=(0, -1, nan)):
    """Mostly a batch of regular matrices. Some have another shape, or one flaw on the diagonal."""
    shape = mutated(rng, (*batch, size, size))
    x = torch.ones(shape) if len(shape) < 2 else torch.eye(*shape[-2:]).expand(shape).clone()
    if rng.random() < 0.3:
        x.view(-1)[-1] = rng.choice(flaws)
    return x.to(dtype)


@pytest.mark.parametrize(
    ("namespace", "names"),
    [
        (linalg, "cholesky cholesky_ex inv inv_ex det slogdet qr matrix_exp"),
        (linalg, "eig eigvals eigh eigvalsh svd svdvals pinv matrix_rank"),
        (torch, "cholesky inverse logdet det svd pinverse"),
    ],
)
def test_ops_on_one_matrix_agree_with_torch(namespace, names):
    def draw(rng):
        op = named(rng, names, namespace)
        # Given a NaN, `eigvals` can end the process, and `matrix_exp` can take for ever.
        flaws = (0, -1) if op in (linalg.eigvals, linalg.matrix_exp) else (0, -1, nan)
        return op, [matrices(rng, rng.choice([(), (2,)]), 3, rng.choice(DTYPES), flaws)]

    agree(draw, 300)


def test_matrix_power_agrees_with_torch():
    agree(
        lambda rng: (linalg.matrix_power, [matrices(rng, (), 2, torch.float32), rng.randint(-2, 2)])
    )


@pytest.mark.parametrize(
    "name", ["solve", "solve_ex", "solve_triangular", "cholesky_solve", "lstsq"]
)
def test_solving_agrees_with_torch(name):
    def draw(rng):
        batch, left = rng.choice([(), (2,), (3,)]), rng.random() < 0.8
        a = matrices(rng, batch, 3, torch.float32)
        b = torch.ones(mutated(rng, rng.choice([(*batch, 3), (*batch, 3, 2), (3, 3), (3,)])))
        if name == "solve_triangular":
            return linalg.solve_triangular, [a, b], {"upper": False, "left": left}
        b = rarely(rng, b, b.double())
        if name == "lstsq":  # it takes a lone matrix for a batch of vectors in some places only
            b = b[None] if b.ndim == a.ndim - 1 > 1 and b.shape != a.shape[:-1] else b
            return linalg.lstsq, [a[..., : rng.choice([2, 3])], b]
        if name == "cholesky_solve":
            return torch.cholesky_solve, [b, a]
        return getattr(linalg, name), [a, b], {"left": left}

    agree(draw, 300)


@pytest.mark.parametrize(
    ("op", "x", "text"),
    [
        (linalg.inv, with_element(torch.eye(3), (1, 1), 0), "its row 1 is all zero"),
        (
            linalg.inv,
            torch.stack([torch.eye(2), torch.ones(2, 2)]),
            "(1,) of `x` is singular: its rows",
        ),
        (linalg.cholesky, LOW_RANK, "in float32 it is singular"),
        (linalg.cholesky, torch.eye(3) - 1, "from -2 to 1, which is too far below 0"),
        (linalg.cholesky, torch.ones(3, 3).tril(), "is not symmetric"),
        (linalg.eig, with_element(torch.eye(3), (0, 1), inf), "`x` holds inf at (0, 1)"),
    ],
)
def test_the_details_say_what_is_wrong_with_the_matrix(op, x, text):
    found = ts.check(op, x)
    assert text in found.details[0]
    assert ("diagonal" in found.hint[0]) == (x is LOW_RANK)


@pytest.mark.parametrize(("x", "is_lost"), [(LOW_RANK, True), (-LOW_RANK + 5, False)])
def test_a_jitter_is_blamed_only_where_a_larger_one_would_do(x, is_lost):
    trace = ts.trace(lambda x: linalg.cholesky((x + 1e-9 * torch.eye(3))[None]), x)
    assert trace.findings.cause[0].startswith(
        "A jitter of 1e-09 was lost to the rounding of float32 at `add`"
        if is_lost
        else "The matrix was computed at `add`"
    )


@pytest.mark.parametrize(
    ("last", "jitter", "expected"),
    [(2**-23, 1e-9, ["lost-jitter cholesky"]), (2**-23, 1e-4, []), (2**-23, 0, []), (1, 1e-9, [])],
)
def test_a_matrix_that_passes_by_one_bit_with_its_jitter_lost_is_a_warning(last, jitter, expected):
    x = torch.tensor([[1, 1], [1, 1 + last]]).float()
    trace = ts.trace(lambda x: linalg.cholesky(x + jitter * torch.eye(2)), x)
    assert trace.error is None
    assert verdicts(trace) == expected


def test_a_nan_in_a_matrix_leads_to_its_origin():
    trace = ts.trace(lambda x: linalg.eig(x.log() + 1), noise(3, 3))
    assert verdicts(trace) == ["linalg-not-finite eig", "nonfinite log"]
    assert trace.findings.cause_step[0] == 0


def test_autocast_decides_whether_sixteen_bits_pass():
    x = torch.eye(2).bfloat16()
    with torch.autocast("cpu"):
        assert ts.check(linalg.inv, x).empty
        assert linalg.inv(x).dtype == torch.float32
