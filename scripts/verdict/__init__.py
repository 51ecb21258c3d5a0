"""`make gpu-verdict`: builds, tests and measures on a GPU machine, within one budget of time.

It must be able to report a failed installation, so it needs only the standard library.
"""
