"""Compressors whose results cannot simply be summed in place of the gradients, one to a file.

They use torch's own operations, so they run on any device, and never make the host wait for a GPU.
"""
