"""Whatever a model or a file calls something stays text in generated code."""

import ast
import enum
import keyword
import math
import random

import pytest
import torch

from tensorscope.codegen import lines
from tensorscope.codegen.expressions import Code, ExpressionWriter
from tensorscope.codegen.names import Identifiers, UniqueNames, graph_names

TEXTS = ["lambda", "self", "a.b", "a_b", "a_b_1", "1", "ﬁ", "fi", "权重", "", " ", "__x", "{x}"]
TEXTS += ["'", '"', '"""', "\\", "a\nraise SystemExit", "\r", "#", "\0", "\u2028", "\ud800"]


class Writer(ExpressionWriter):
    def other(self, item):
        return "other"


WRITER = Writer()


def evaluated(code, **names):
    return eval(code.encode(), {"torch": torch, **names})


@pytest.mark.parametrize(
    "data",
    [
        TEXTS,
        {text: (text,) for text in TEXTS},
        [(), -0.0, 1e-30, math.inf, -math.inf, math.nan, None, True, b"\xff'", ..., 2**70],
        [complex(1, -math.inf), slice(None, -1, 2), range(3)],
        [torch.int8, torch.device("cuda:1"), torch.strided, torch.channels_last],
    ],
)
def test_a_literal_gives_its_data_back(data):
    assert repr(evaluated(WRITER.literal(data))) == repr(data)


def test_a_subclass_cannot_write_its_own_code():
    class Text(str):
        def __repr__(self):
            return "exit()"

    items = [Text("a"), enum.IntEnum("Kind", "A").A, Code("x + 1")]
    assert WRITER.literal(items) == "[other, other, x + 1]"


def test_any_text_can_be_a_keyword_argument():
    keywords = {text: place for place, text in enumerate(TEXTS)}
    assert evaluated(WRITER.call("dict", **keywords)) == keywords


@pytest.mark.parametrize("text", TEXTS)
def test_comments_and_docstrings_hold_no_code(text):
    assert ast.parse(lines.comment(text)).body == []
    (statement,) = ast.parse(lines.docstring(text)).body
    assert statement.value.value == text


@pytest.mark.parametrize(
    ("target", "line"),
    [("a", "a = f"), (("a",), "(a,) = f"), (("a", ("b", "_")), "a, (b, _) = f")],
)
def test_an_assignment_unpacks_as_its_target_says(target, line):
    def code(item):
        return tuple(map(code, item)) if isinstance(item, tuple) else Code(item)

    assert WRITER.assignment(code(target), "f") == line


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("attributes", [False, True])
def test_identifiers_differ_as_python_reads_them(seed, attributes):
    allocator = Identifiers(["torch"], attributes=attributes)
    wanted = random.Random(seed).choices([*TEXTS, *keyword.kwlist[:5], "torch"], k=80)
    names = [allocator.claim(text) for text in wanted]
    assert lines.names_in(", ".join(names)) == set(names) - {"torch"}
    assert len(set(names)) == len(wanted)


def test_a_numbered_name_passes_over_those_that_are_taken():
    names = UniqueNames(["x_1"])
    assert [*map(names.claim, ["x", "x", "x_2", "x"])] == ["x", "x_2", "x_2_1", "x_3"]
    assert [*map(graph_names().claim, ["relu", "relu"])] == ["relu", "relu#2"]


def test_a_module_class_runs_with_just_the_imports_that_it_uses():
    forward = lines.method("forward", ["x"], ["# math.pi", "return F.relu(x) * self.k"])
    code = lines.module_class("Net", forward, init=["self.k = 2"])
    imports = lines.import_lines(lines.names_in("\n".join(code)))
    assert imports == ["import torch.nn.functional as F", "from torch import nn"]
    exec(lines.source_file(imports, [], code), namespace := {})
    assert namespace["Net"]()(torch.tensor([-1, 3])).tolist() == [0, 6]
