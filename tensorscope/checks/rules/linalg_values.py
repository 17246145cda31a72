"""Conditions on the elements of a matrix. Rounding decides them, so torch's kernels are asked."""

import torch

from tensorscope.checks.catalog import define
from tensorscope.checks.operands import Entries, Operand
from tensorscope.checks.registry import Violations
from tensorscope.checks.rules.conditions import first_outside
from tensorscope.record.notation import dtype_text, number_text, shape_text
from tensorscope.tracing.statistics import first_position

NOT_FINITE = define("linalg-not-finite", "A matrix to be factorised must hold no NaN or inf.")
INDEFINITE = define("linalg-not-definite", "Cholesky takes only positive-definite matrices.")
SINGULAR = define("linalg-singular", "A matrix to be inverted or solved with must not be singular.")


def can_decompose(x: Operand, op: str, *settings: object) -> Violations:
    """`torch.linalg`'s `op` takes these elements. Only some kernels refuse a NaN."""
    for found in _is_finite(x):
        if op in ("eig", "eigvals"):
            yield found
            return
        try:
            getattr(torch.linalg, op)(_elements(x), *settings)
        except RuntimeError:
            yield found


def is_positive_definite(x: Operand, upper: bool) -> Violations:
    """Each matrix has a Cholesky factor."""
    failed = torch.linalg.cholesky_ex(_elements(x), upper=upper).info
    if not failed.any():
        return
    if wrong := [*_is_finite(x)]:
        yield from wrong
        return
    subject, matrix = _first_failed(x, failed)
    eigenvalues = torch.linalg.eigvalsh(matrix, "U" if upper else "L")
    lowest, highest = float(eigenvalues[0]), float(eigenvalues[-1])
    rounding = len(matrix) * torch.finfo(_elements(x).dtype).eps * float(eigenvalues.abs().max())
    details = f"{subject} has eigenvalues from {number_text(lowest)} to {number_text(highest)}"
    if float((matrix - matrix.mH).abs().max()) > rounding:
        details = (
            f"{subject} is not symmetric, and only its {('lower', 'upper')[upper]} half is read."
        )
        yield INDEFINITE(details, Entries(x))
    elif lowest < -rounding:
        yield INDEFINITE(f"{details}, which is too far below 0 to be rounding.", Entries(x))
    elif flaw := _plain_flaw(matrix):
        yield INDEFINITE(f"{subject} is singular: {flaw}.", Entries(x))
    else:
        yield INDEFINITE(
            f"{details}, so in {dtype_text(x.dtype)} it is singular.",
            Entries(x, is_marginal=True),
            hint="A covariance of fewer samples than features is singular. If this one is meant "
            f"to be nearly so, add more than {rounding:.1g} to its diagonal.",
        )


def is_invertible(x: Operand) -> Violations:
    """No matrix has a pivot of exactly 0."""
    failed = torch.linalg.inv_ex(_elements(x)).info
    if not failed.any():
        return
    if wrong := [*_is_finite(x)]:
        yield from wrong
        return
    subject, matrix = _first_failed(x, failed)
    rank = int(torch.linalg.matrix_rank(matrix, rtol=torch.finfo(_elements(x).dtype).eps))
    flaw = _plain_flaw(matrix)
    yield SINGULAR(
        f"{subject} is singular: {flaw or f'its rank is {rank} of {len(matrix)}'}.",
        Entries(x, is_marginal=not flaw),
        hint="" if flaw else "If it is meant to have a low rank, use `lstsq` or `pinv`.",
    )


def _is_finite(x: Operand) -> Violations:
    if x.dtype.is_complex:
        found = "" if x.elements.isfinite().all() else f"{x} holds NaN or inf"
    else:
        found = first_outside(x, torch.finfo(x.dtype).min, torch.finfo(x.dtype).max)
    if found:
        yield NOT_FINITE(f"{found}.")


def _elements(x: Operand) -> torch.Tensor:
    """Sixteen bits get this far only where autocast widens them."""
    return x.elements.to(torch.promote_types(x.dtype, torch.float32))


def _first_failed(x: Operand, failed: torch.Tensor) -> tuple[str, torch.Tensor]:
    """A name for the first matrix of the batch that failed, and a float64 copy of it."""
    position, count = first_position(failed != 0), int(failed.count_nonzero())
    matrix = x.elements[position].cpu().to(torch.promote_types(x.dtype, torch.float64))
    if not position:
        return str(x), matrix
    others = f" (the first of {count:,} that fail)" if count > 1 else ""
    return f"The matrix at {shape_text(position)} of {x}{others}", matrix


def _plain_flaw(matrix: torch.Tensor) -> str:
    """What makes a matrix singular at any precision, if it can be seen at a glance."""
    if not matrix.any():
        return "it is all zero"
    for name, lines in (("row", matrix), ("column", matrix.T)):
        if not (filled := lines.any(-1)).all():
            return f"its {name} {first_position(~filled)[0]} is all zero"
        seen: dict[bytes, int] = {}
        for index, line in enumerate(lines.resolve_conj().numpy()):
            if (earlier := seen.setdefault(line.tobytes(), index)) != index:
                return f"its {name}s {earlier} and {index} are equal"
    return ""
