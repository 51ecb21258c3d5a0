"""The timeline shows every rank's operations in one Chrome trace.

On each rank, `recorder` sends the core's spans and the front ends' `marks` to rank 0.
There `clocks` aligns their times, and `chrome_trace` writes the file, which `rondel.report` reads.
"""
