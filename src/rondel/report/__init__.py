"""This package works out from a timeline where a job's time went. `rondel report` shows it.

    report = analyse(read("trace.json"))
    [(step.number, step.parts.hidden, step.parts.exposed) for step in report.steps]

`events` parses the file, and `trace` turns the events into columns. `analysis` computes the figures
with `steps`, `traffic` and `blame`. `advice` and `tables` put them in words, for the `terminal` and
for the `page` with its `plots`. Only those last three import the slow libraries.
"""

from rondel.report.analysis import Report, analyse
from rondel.report.events import TraceError
from rondel.report.trace import read

__all__ = ["Report", "TraceError", "analyse", "read"]
