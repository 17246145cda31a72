"""Compiles and formats generated source."""

import hashlib
import linecache
import subprocess
from types import CodeType
from typing import Any

from ruff import find_ruff_bin  # type: ignore[import-untyped]

from tensorscope.errors import LoadError


def executed(source: str, label: str) -> tuple[dict[str, Any], str]:
    """The source's globals, and the file name under which steps and tracebacks show its lines."""
    filename = f"<{label} {hashlib.sha256(source.encode()).hexdigest()[:8]}>"
    namespace: dict[str, Any] = {"__name__": "generated"}
    exec(_compiled(source, filename), namespace)
    # With no time of change, `linecache.checkcache` leaves the entry alone.
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    return namespace, filename


def formatted(source: str) -> str:
    """As ruff lays it out. Ruff also drops the imports that are not needed, and sorts the rest."""
    _compiled(source, "<generated>")
    for task in ["check", "--select=F401,I", "--fix-only"], ["format"]:
        command = [find_ruff_bin(), *task, "--isolated", "--no-cache", "--quiet", "-"]
        source = subprocess.check_output(command, input=source, encoding="utf-8")
    return source


def _compiled(source: str, filename: str) -> CodeType:
    try:
        return compile(source, filename, "exec")
    except SyntaxError as error:  # such as more than 20 loops inside each other
        raise LoadError(f"Python cannot compile this model: {error.msg}.") from error
