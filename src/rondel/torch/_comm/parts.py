"""Finds the plain tensors in which a tensor keeps its values, whatever its class or layout."""

import torch
from torch import Tensor

_PLAIN_TYPES = Tensor, torch.nn.Parameter


def has_own_memory(tensor: Tensor) -> bool:
    """Test for a dense tensor whose values lie at its own address."""
    return tensor.layout is torch.strided and not _attributes_of(tensor)


def parts_of(name: str, tensor: Tensor) -> list[tuple[str, Tensor]]:
    """Return the tensors inside a wrapper subclass, such as a quantized weight, or else the tensor.

    A tensor on the meta device has no values, and so no parts.
    """
    if attributes := _attributes_of(tensor):
        return [part for a in attributes for part in parts_of(f"{name}.{a}", getattr(tensor, a))]
    return [] if tensor.is_meta else [(name, tensor)]


def dense_parts_of(tensor: Tensor) -> list[Tensor]:
    """Return dense tensors that are equal on two ranks if `tensor` is. They may be copies."""
    dense = []
    for _, part in parts_of("", tensor):
        if part.layout is not torch.strided:
            entries = part.detach().to_sparse_coo().coalesce()
            dense += [entries.indices(), entries.values()]
        elif part.untyped_storage().nbytes():  # Offloading may have freed the memory.
            dense.append(part.int_repr() if part.is_quantized else part)
    return dense


def _attributes_of(tensor: Tensor) -> list[str]:
    if type(tensor) in _PLAIN_TYPES:
        return []
    if flatten := getattr(tensor, "__tensor_flatten__", None):
        return [name for name in flatten()[0] if isinstance(getattr(tensor, name), Tensor)]
    if tensor.layout is not torch.strided or tensor.data_ptr():
        return []
    return sorted(name for name, value in vars(tensor).items() if isinstance(value, Tensor))
