"""A report as a screen or two of plain text."""

import textwrap

from tabulate import tabulate

from rondel.report import advice, tables
from rondel.report.analysis import Report

_WIDTH = 100
_ROWS = 8


def summary(report: Report) -> str:
    shown = (
        tables.overview(report),
        tables.ranks(report, _ROWS),
        tables.buckets(report, _ROWS + 2),
        tables.others(report, _ROWS - 3),
    )
    blocks = [
        f"{tables.scope(report)}\n{textwrap.fill(advice.headline(report), _WIDTH)}",
        *(_table(table) for table in shown if table.rows),
        "\n".join(["Advice", *map(_item, advice.advice(report))]),
        "\n".join(["Notes", *map(_item, advice.notes(report))]),
    ]
    return "\n\n".join(blocks)


def _table(table: tables.Table) -> str:
    sides = ["left", *["right"] * (len(table.headers) - 1)]
    text = tabulate(table.rows, table.headers, disable_numparse=True, colalign=sides)
    return f"{table.title}\n{textwrap.indent(text, '  ')}"


def _item(text: str) -> str:
    return textwrap.fill(
        text, _WIDTH, initial_indent="  - ", subsequent_indent="    ", break_on_hyphens=False
    )
