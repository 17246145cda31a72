"""Runs a magic's Python as part of the cell that it was typed in."""

import ast
import contextlib
import itertools
import linecache
import re
import sys
from collections.abc import Callable, Iterable
from types import CodeType, FrameType
from typing import Any, TypeVar

from IPython.core.interactiveshell import InteractiveShell
from IPython.utils.text import DollarFormatter

from tensorscope.errors import UsageError
from tensorscope.jupyter.options import unquoted
from tensorscope.loading.input_files import is_input_file, with_files_read
from tensorscope.loading.media import is_media_file
from tensorscope.record.exceptions import message_of
from tensorscope.record.notation import suggestion
from tensorscope.tracing.source import SIDEBAR_FILE

T = TypeVar("T")

_CALLEE = "_tensorscope_callee"
_STRINGS = re.compile(r"""\[\s*(('[^']*'|"[^"]*")\s*(,\s*)?)+\]""")
_BARE_WORDS = re.compile(r"""'[^']*'|"[^"]*"|(?P<bare>[^\s,=()'"][^,=()'"]*?)(?=\s*(?:[,)]|$))""")
_sidebar_inputs = itertools.count()


def _quoted_if_file(word: re.Match[str]) -> str:
    bare = word["bare"] or ""
    return repr(bare) if is_input_file(bare) or is_media_file(bare) else word[0]


class Cell:
    """Where one magic was typed: its variables, its cell number and its line."""

    def __init__(self, shell: InteractiveShell, caller: FrameType) -> None:
        self._shell = shell
        label = shell.compile.format_code_name(caller.f_code.co_filename)
        self._number = int(re.sub(r"\D", "", label[1])) if label else shell.execution_count
        self._line = caller.f_lineno if label else 1
        self.variables: dict[str, Any] = shell.user_ns
        if label and caller.f_locals is not shell.user_ns:  # the magic is inside a function
            self.variables = {**shell.user_ns, **caller.f_locals}

    def text(self, word: str) -> str:
        """A word without its quotes, and with `$name` and `{name}` filled in as in any magic."""
        with contextlib.suppress(Exception):  # IPython too then leaves the word as it is
            word = DollarFormatter().vformat(word, (), self.variables)
        return unquoted(word)

    def texts(self, words: Iterable[str]) -> list[str]:
        """The same for several words, where a list of strings stands for its items."""
        texts: list[str] = []
        for text in map(self.text, words):
            texts += self.evaluate(text) if _STRINGS.fullmatch(text) else [text]
        return texts

    def evaluate(self, code: str) -> Any:
        """The value of an expression, among the cell's variables."""
        try:
            tree, file = self._parse(code, "eval")
        except SyntaxError as error:
            raise UsageError(f"{code!r} is not a Python expression: {error.msg}.") from None
        return self._evaluate(tree, file, {})

    def call(self, function: Callable[..., T], arguments: str) -> T:
        """Call with `x, mask=m`, with or without brackets. Findings show it as the user's line.

        The name of a file of arrays stands for what it holds.
        """

        def callee(*args: Any, **kwargs: Any) -> T:
            args, kwargs = with_files_read(args, kwargs)
            return function(*args, **kwargs)

        name, arguments = function.__name__, _BARE_WORDS.sub(_quoted_if_file, arguments)
        bracketed = [name + arguments] if arguments.startswith("(") else []
        for code in (*bracketed, f"{name}({arguments})", f"{name}({arguments}\n)"):  # or a comment
            try:
                tree, file = self._parse(code, "eval")
            except SyntaxError:
                continue
            if isinstance(tree.body, ast.Call) and isinstance(tree.body.func, ast.Name):
                tree.body.func.id = _CALLEE  # the user may have a variable called `run`
                result: T = self._evaluate(tree, file, {_CALLEE: callee})
                return result
        raise UsageError(
            f"Write the arguments as in a Python call, such as x, mask=m; got {arguments!r}."
        )

    def compile_body(self, body: str) -> tuple[CodeType, CodeType]:
        """The statements of a cell magic, and its final expression or else `None`."""
        blank = body[: len(body) - len(body.lstrip())].count("\n")  # which IPython strips
        tree, file = self._parse("\n" * (1 + blank) + self._shell.transform_cell(body), "exec")
        tree = self._shell.transform_ast(tree)
        last: Any = ast.parse("None", mode="eval")
        if tree.body and isinstance(tree.body[-1], ast.Expr):
            last.body = tree.body.pop().value
        return self._shell.compile(tree, file, "exec"), self._shell.compile(last, file, "eval")

    def _parse(self, code: str, mode: str) -> tuple[Any, str]:
        source = "\n" * (self._line - 1) + code
        file = self._shell.compile.cache(source, self._number)
        return ast.parse(source, file, mode), file

    def _evaluate(self, tree: ast.Expression, file: str, extra: dict[str, Any]) -> Any:
        """A mistake in the typed text gets one line. An error from deeper keeps its traceback."""
        try:
            return eval(compile(tree, file, "eval"), self.variables, extra)
        except Exception as error:
            typed = error.__traceback__ and error.__traceback__.tb_next
            deeper = typed and typed.tb_next
            if deeper and deeper.tb_frame.f_code.co_name != "__getattr__":  # as modules have
                raise
            name = error.name if isinstance(error, NameError) else None
            near = suggestion(name, self.variables) if name else ""
            raise UsageError(f"{type(error).__name__}: {message_of(error)}.{near}") from None


class _SidebarCell(Cell):
    """Files its code under a name that findings show as the sidebar, and not as a cell."""

    def _parse(self, code: str, mode: str) -> tuple[Any, str]:
        file = f"{next(_sidebar_inputs)}{SIDEBAR_FILE}"
        linecache.cache[file] = (len(code), None, f"{code}\n".splitlines(keepends=True), file)
        return ast.parse(code, file, mode), file


def sidebar_cell() -> Cell:
    """Stands in for a cell, for Python that was typed in the sidebar."""
    return _SidebarCell(InteractiveShell.instance(), sys._getframe())
