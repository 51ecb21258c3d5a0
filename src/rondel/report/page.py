"""A report as one HTML page, which loads nothing and runs nothing."""

import base64
from importlib import resources

import jinja2

from rondel.report import advice, tables
from rondel.report.analysis import Report
from rondel.report.plots import plots
from rondel.report.words import printable

_ROWS = 24


def page(report: Report, name: str) -> str:
    """Return the page's HTML. `name` is the trace's file name."""
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    template = resources.files("rondel.report").joinpath("page.html").read_text("utf-8")
    return environment.from_string(template).render(
        name=printable(name),
        scope=tables.scope(report),
        headline=advice.headline(report),
        advice=advice.advice(report),
        notes=advice.notes(report),
        has_buckets=bool(report.optimizers),
        typical=report.typical,
        overview=tables.overview(report),
        steps=tables.steps(report, _ROWS // 2),
        ranks=tables.ranks(report, _ROWS // 2),
        buckets=tables.buckets(report, _ROWS),
        others=tables.others(report, _ROWS // 2),
        plots={key: base64.b64encode(svg).decode() for key, svg in plots(report).items()},
    )
