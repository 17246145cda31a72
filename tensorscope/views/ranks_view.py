"""The ranks of a job side by side: as tables, as plain text and as HTML."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import pandas as pd

from tensorscope.record.notation import counted, number_text
from tensorscope.training.distributed.ranks import Difference, Ranks, first_error, role
from tensorscope.views.markup import Html, grid, heading, page, tag
from tensorscope.views.tables.trace_tables import table

_RANKS = {"fault": "str", "stage": "str", "iteration": "Int64", "loss": float}
_RANKS |= {"check": "str", "op": "str", "module": "str"}
_DIFFERENCES = {"name": "str", "call": "Int64", "kind": "str", "ranks": object, "details": "str"}
_SHOWN_IN_TEXT, _SHOWN_IN_HTML = 8, 200


@dataclass(frozen=True)
class Overview:
    verdict: str
    ranks: pd.DataFrame
    differences: Sequence[Difference]


def ranks_table(ranks: Ranks, born: list[int], world_size: int) -> pd.DataFrame:
    rows: list[tuple[object, ...]] = []
    for rank in range(world_size):
        fault = role(rank, ranks, born)
        if rank not in ranks:
            rows.append((fault, "", None, None, "", "", ""))
            continue
        provenance, found = ranks[rank].provenance, first_error(ranks[rank])
        stage = provenance.stage.removeprefix("received")
        what = (found.check, found.op, found.module) if found else ("", "", "")
        rows.append((fault, stage, provenance.iteration, float(provenance.loss or "nan"), *what))
    return table(rows, _RANKS, "rank")


def differences_table(differences: Sequence[Difference]) -> pd.DataFrame:
    rows = ((x.name, x.call, x.kind, x.ranks, x.details) for x in differences)
    return table(rows, _DIFFERENCES, None)


def overview_text(overview: Overview) -> str:
    paragraphs = [
        overview.verdict,
        _aligned([["rank", *_RANKS], *_cells(overview, _SHOWN_IN_TEXT)]),
    ]
    if rest := len(overview.ranks[_SHOWN_IN_TEXT:]):
        paragraphs[-1] += f"\n  and {counted(rest, 'more rank')}"
    if differences := overview.differences:
        shown = _aligned([[_label(x), x.details] for x in differences[:_SHOWN_IN_TEXT]])
        rest = len(differences[_SHOWN_IN_TEXT:])
        paragraphs.append(
            f"Where the ranks differ:\n{shown}" + f"\n  and {rest:,} more" * bool(rest)
        )
    return "\n\n".join(paragraphs)


def overview_html(overview: Overview) -> str:
    ranks = (
        tag("tr.flagged" if cells[1] == "born" else "tr", (tag("td", cell) for cell in cells))
        for cells in _cells(overview, _SHOWN_IN_HTML)
    )
    return page(
        heading(f"Job of {counted(len(overview.ranks), 'rank')}"),
        tag("div", tag("b", overview.verdict)),
        tag("div.scroll.tall.snug", grid("rows", ["rank", *_RANKS], ranks)),
        _differences_html(overview.differences) if overview.differences else None,
    )


def _differences_html(differences: Sequence[Difference]) -> Html:
    rows = (
        tag("tr", tag("td", _label(x)), tag("td.muted", x.kind), tag("td", x.details))
        for x in differences[:_SHOWN_IN_HTML]
    )
    body = tag("div.scroll.tall.snug", grid("rows", ["where", "kind", "details"], rows))
    return tag("details", tag("summary", f"Where the ranks differ ({len(differences):,})"), body)


def _cells(overview: Overview, most: int) -> Iterator[list[str]]:
    """However many ranks there are, those where the fault was born are among the rows."""
    ranks = overview.ranks.sort_values("fault", key=lambda x: x != "born", kind="stable")
    for rank, row in ranks.head(most).sort_index().iterrows():
        iteration = "" if pd.isna(row["iteration"]) else str(row["iteration"])
        has_none = pd.isna(row["loss"]) and row["stage"] in ("", "exception")
        loss = "" if has_none else number_text(row["loss"])
        yield [
            str(rank),
            *row[["fault", "stage"]],
            iteration,
            loss,
            *row[["check", "op", "module"]],
        ]


def _label(difference: Difference) -> str:
    name = difference.name or "the model"
    if difference.call is None:
        return f"gradient of {name}"
    return f"{name} (call {difference.call})" if difference.call else name


def _aligned(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(f"  {'  '.join(map(str.ljust, row, widths))}".rstrip() for row in rows)
