"""Factorising, inverting and solving with matrices: `torch.linalg` and its older spellings."""

from tensorscope.checks.catalog import define
from tensorscope.checks.operands import Operand, Size
from tensorscope.checks.registry import Violations, rule
from tensorscope.checks.rules import linalg_values as values
from tensorscope.checks.rules.conditions import (
    broadcast_together,
    has_full_precision,
    has_rank,
    has_rank_at_least,
    is_floating,
    same_dtype,
)
from tensorscope.checks.rules.layer_conditions import same_size

SQUARE = define("linalg-not-square", "This op takes only square matrices.")
SIDES = define("linalg-sides", "Both sides of a linear system must have as many equations.")


@rule("cholesky")
def cholesky(input: Operand, upper: bool = False) -> Violations:
    yield from [*_square_matrices(input)] or values.is_positive_definite(input, upper)


@rule("inv", "inverse")
def inv(input: Operand) -> Violations:
    yield from [*_square_matrices(input)] or values.is_invertible(input)


@rule("cholesky_ex", "inv_ex", "cholesky_inverse", "det", "slogdet", "logdet")
def determinant(input: Operand) -> Violations:
    yield from _square_matrices(input)


@rule("eig", "eigvals", "eigh", "eigvalsh")
def eig(input: Operand, UPLO: str = "L", *, op: str) -> Violations:
    settings = (UPLO,) if op.endswith("h") else ()
    yield from [*_square_matrices(input)] or values.can_decompose(input, op, *settings)


@rule("svd", "svdvals", "pinv", "pinverse", "matrix_rank")
def svd(input: Operand, *, hermitian: bool = False) -> Violations:
    wrong = [*(_square_matrices if hermitian else _matrices)(input)]
    yield from wrong or values.can_decompose(input, "eigvalsh" if hermitian else "svdvals")


@rule("qr")
def qr(input: Operand) -> Violations:
    yield from _matrices(input)


@rule("matrix_exp")
def matrix_exp(input: Operand) -> Violations:
    yield from _is_square(input)
    yield from is_floating(input, complex_too=True)


@rule("matrix_power")
def matrix_power(input: Operand, n: int) -> Violations:
    yield from inv(input) if n < 0 else _is_square(input)


@rule("solve", "solve_ex")
def solve(input: Operand, other: Operand, *, left: bool = True, op: str) -> Violations:
    wrong = [*_square_matrices(input), *has_rank_at_least(other, 1 if left else 2)]
    if not wrong and (other.ndim == 1 or other.shape == input.shape[:-1]):
        wrong += same_size(SIDES, "numbers of equations", (input, -2), (other, -1))
        if not left:
            wrong.append(
                SIDES(f"{other.is_shape}, so it is read as vectors; `left=False` takes none.")
            )
    elif not wrong:
        wrong += _sides(input, other, -2 if left else -1)
    wrong += same_dtype(input, other, autocast=True)
    yield from wrong or (values.is_invertible(input) if op == "solve" else ())


@rule("lstsq")
def lstsq(input: Operand, other: Operand) -> Violations:
    wrong = [*_matrices(input), *has_rank_at_least(other, 1)]
    wrong = wrong or [*has_rank(other, input.ndim - 1, input.ndim)]
    if not wrong and (other.ndim == 1 or other.shape == input.shape[:-1]):
        wrong += same_size(SIDES, "numbers of equations", (input, -2), (other, -1))
    elif not wrong:
        wrong += _sides(input, other, -2)
    wrong += same_dtype(input, other, autocast=True)
    yield from wrong or values.can_decompose(input, "lstsq", other.elements)


@rule("solve_triangular")
def solve_triangular(input: Operand, other: Operand, *, left: bool = True) -> Violations:
    wrong = [*_is_square(input), *has_rank_at_least(other, 2)]
    yield from wrong or _sides(input, other, -2 if left else -1)


@rule("cholesky_solve")
def cholesky_solve(input: Operand, input2: Operand) -> Violations:
    wrong = [*_square_matrices(input2), *has_rank_at_least(input, 2)]
    yield from wrong or _sides(input2, input, -2)
    yield from same_dtype(input, input2, autocast=True)


def _sides(matrix: Operand, other: Operand, axis: int) -> Violations:
    hint = ""
    if axis == -2 and other.shape[-1] == matrix.shape[-1]:
        hint = f"If {other} is a batch of vectors, make each a column with `.unsqueeze(-1)`."
    clash = [*same_size(SIDES, "numbers of equations", (matrix, axis), (other, axis), hint)]
    yield from clash or broadcast_together([matrix, other], skip=2)


def _is_square(x: Operand) -> Violations:
    if x.ndim < 2:
        yield from has_rank_at_least(x, 2)
    elif x.shape[-2] != x.shape[-1]:
        yield SQUARE(
            f"{x.is_shape}: its last two axes are {x.shape[-2]} and {x.shape[-1]}.",
            Size(x, -1, wanted=x.shape[-2]),
            Size(x, -2, wanted=x.shape[-1]),
        )


def _matrices(x: Operand) -> Violations:
    yield from has_rank_at_least(x, 2)
    yield from _has_kernel(x)


def _square_matrices(x: Operand) -> Violations:
    yield from _is_square(x)
    yield from _has_kernel(x)


def _has_kernel(x: Operand) -> Violations:
    """Whether a matrix with no elements has its dtype checked depends on the op."""
    if x.numel:
        yield from [*is_floating(x, complex_too=True)] or has_full_precision(x)
