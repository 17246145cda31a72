"""The piece of the user's source that was running when an error was raised."""

import ast

import pytest
import torch

from tensorscope.tracing.sites import site_at
from tensorscope.tracing.source import expression


@pytest.mark.parametrize(
    ("statement", "kind"),
    [
        ("x.relu().view(5)", ast.Call),
        ("(x\n.relu()\n.view(5))", ast.Call),
        ("x @ torch.ones(3)", ast.BinOp),
        ("x[7]", ast.Subscript),
        ("x[:] = torch.ones(3)", ast.Assign),
        ("x += torch.ones(3)", ast.AugAssign),
        ("if x: pass", ast.If),
        ("while x: pass", ast.While),
        ("rows, columns = x.shape", ast.Tuple),
    ],
)
def test_the_failing_expression_or_statement_is_found(tmp_path, statement, kind):
    (file := tmp_path / "model.py").write_text(statement)
    with pytest.raises((RuntimeError, IndexError, ValueError)) as raised:
        exec(compile(statement, file, "exec"), {"torch": torch, "x": torch.ones(2)})
    entry = raised.value.__traceback__.tb_next
    assert type(expression(site_at(entry.tb_frame, entry.tb_lineno, entry.tb_lasti))) is kind
