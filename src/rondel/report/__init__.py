"""Where a job's time went, from its timeline. `rondel report` shows it.

    report = analyse(read("trace.json"))
    [(step.number, step.parts.hidden, step.parts.exposed) for step in report.steps]

A file becomes `events`, those a `trace`, and that an `analysis`, by way of `steps`, `traffic` and
`blame`. `advice` and `tables` put it in words, for the `terminal` and the `page` with its `plots`.
Importing this package imports none of the libraries that those last three need.
"""

from rondel.report.analysis import Report, analyse
from rondel.report.events import TraceError
from rondel.report.trace import read

__all__ = ["Report", "TraceError", "analyse", "read"]
