"""`make gpu-verdict`: builds, tests and measures on a GPU machine, within one budget of time.

The verdict must be able to report a failed installation, so it needs only the standard library.
"""
