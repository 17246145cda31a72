"""Reads the user's source at a site, on demand."""

import ast
import functools
import itertools
import linecache
import sys
from pathlib import Path

from tensorscope.record.notation import shortened
from tensorscope.record.paths import path_in_packages
from tensorscope.record.steps import Excerpt, Site

SIDEBAR_FILE = "/sidebar"  # how the name of the code that was typed there ends

_NodesByEnd = dict[tuple[int | None, int | None], list[ast.expr | ast.stmt]]


def place(site: Site) -> str:
    """The user's line first: `model.py:41 via _backends.py:261`."""
    first = leading(site)
    return line_label(site) if first is site else f"{line_label(first)} via {line_label(site)}"


def leading(site: Site) -> Site:
    """The line that places a step. The line that ran the trace would be the same for all."""
    return site if site.shown.starts_run else site.shown


def line_label(site: Site) -> str:
    """`model.py:41`, `In[3]:7` for a notebook cell, or `node /fc/Gemm, line 9` for ONNX."""
    if site.node:
        return f"node {shortened(site.node, 120)}" + (f", line {site.line}" if site.line else "")
    if site.file.endswith(SIDEBAR_FILE):
        return "the sidebar's call"
    return f"{_label(site)}:{site.line}" if site.file else ""


def frame_label(site: Site) -> str:
    """As `line_label`, but it names a library's package: `einops/_backends.py:261`."""
    inside = path_in_packages(site.file) if site.in_library else ""
    return f"{inside}:{site.line}" if inside else line_label(site)


def file_label(file: str) -> str:
    # A cell's file is a meaningless temporary name. The shell, if there is one, knows its number.
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    cell = shell and shell.compile.format_code_name(file)
    return str(cell[1]) if cell else Path(file).name


def line_text(site: Site) -> str:
    if isinstance(site, Excerpt):
        return site.text
    return linecache.getline(site.file, site.line).strip()


def excerpt(site: Site) -> Excerpt:
    """The site with all that the views show of it."""
    return Excerpt(site.file, site.line, node=site.node, label=_label(site), text=line_text(site))


def expression(site: Site) -> ast.AST | None:
    """The expression or statement that was running, if its source can be had.

    It also finds the `if x:` of an ambiguous truth value and the `a, b = x.shape` of a failed
    unpacking, for which the `executing` library has no node.
    """
    if site.code is None:
        return None
    span = next(itertools.islice(site.code.co_positions(), site.offset // 2, None), None)
    if span is None:
        return None
    first, last, start, end = span
    if first is None or last is None or start is None or end is None:
        return None
    nodes = _nodes_by_end("".join(linecache.getlines(site.file)))
    candidates = nodes.get((last, end), [])
    # A method call that is spread over lines starts, for the compiler, at the method's name.
    enclosing = [node for node in candidates if (node.lineno, node.col_offset) <= (first, start)]
    node = max(enclosing, key=_innermost, default=None)
    if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store):
        return _assignment_to(node, nodes)
    return node


def _label(site: Site) -> str:
    return site.label if isinstance(site, Excerpt) else file_label(site.file)


def _assignment_to(target: ast.Subscript, nodes: _NodesByEnd) -> ast.AST:
    everything = itertools.chain.from_iterable(nodes.values())
    assignments = (node for node in everything if isinstance(node, ast.Assign))
    return next((node for node in assignments if target in node.targets), target)


def _innermost(node: ast.expr | ast.stmt) -> tuple[int, int, bool]:
    return node.lineno, node.col_offset, isinstance(node, ast.expr)


@functools.lru_cache(maxsize=8)
def _nodes_by_end(text: str) -> _NodesByEnd:
    nodes: _NodesByEnd = {}
    try:
        tree = ast.parse(text)
    except (SyntaxError, ValueError):  # the file has been edited since it was imported
        return nodes
    for node in ast.walk(tree):
        if isinstance(node, ast.expr | ast.stmt):
            nodes.setdefault((node.end_lineno, node.end_col_offset), []).append(node)
    return nodes
