"""Makes sharded state comparable with one process's."""

from torch.utils._pytree import tree_map


def whole(values):
    """Gather each `DTensor` in nested lists and dicts, by torch's own means."""
    return tree_map(lambda v: v.full_tensor() if hasattr(v, "full_tensor") else v, values)
