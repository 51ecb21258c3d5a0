"""The timeline shows every rank's operations in one Chrome trace.

On each rank, `recorder` takes the core's spans and sends them to rank 0. There `clocks` aligns
their times, and `chrome_trace` writes the file, which `rondel.report` reads.
"""
