"""A group's id tells its kind. Process sets come first, then pairs, then torch.distributed's."""

FIRST_PAIR_ID = 1 << 32
PRIVATE_IDS = range(1 << 48, 1 << 52)
"""A timeline is JSON, whose readers keep only 53 bits of a number."""
