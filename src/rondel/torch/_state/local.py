"""A local tensor differs from rank to rank on purpose, as an expert or an embedding table may.

Rondel does not broadcast, reduce or compare it. The mark is the attribute that DDP puts on the
tensors which it is told to ignore, so code that was written for DDP needs no change.
"""

import weakref
from collections.abc import Iterable

from torch import Tensor, nn
from torch.optim import Optimizer

from rondel._runtime.process_sets import ProcessSet
from rondel.torch._comm.parts import has_own_memory
from rondel.torch._comm.tensors import parameters_of

_MARK, _LIST = "_ddp_ignored", "_ddp_params_and_buffers_to_ignore"
_known: "weakref.WeakValueDictionary[int, Tensor]" = weakref.WeakValueDictionary()


def is_local(tensor: Tensor) -> bool:
    return getattr(tensor, _MARK, False)


def mark(tensors: Iterable[Tensor]) -> None:
    for tensor in tensors:
        setattr(tensor, _MARK, True)
        _known[id(tensor)] = tensor


def learn_marks(tensors: Iterable[Tensor]) -> None:
    """Take note of the marks that DDP's function has made, or that a pickle has brought."""
    mark(filter(is_local, tensors))


def ignore_in(module: nn.Module) -> None:
    """Put all of the module's tensors on DDP's list too, since a cast replaces its buffers."""
    names = [name for name, _ in (*module.named_parameters(), *module.named_buffers())]
    setattr(module, _LIST, names)


def learn_ignored(model: nn.Module) -> None:
    """Mark the tensors in DDP's list of names, which a program may have set by hand."""
    for module in model.modules():
        if names := set(getattr(module, _LIST, ())):
            named = [*module.named_parameters(), *module.named_buffers()]
            mark(tensor for name, tensor in named if name in names)
    learn_marks([*model.parameters(), *model.buffers()])


def replicated(tensors: list[Tensor], process_set: ProcessSet) -> list[Tensor]:
    """Return the tensors that are the same on all ranks of the set.

    A smaller set that is given only local tensors is taken to be the ranks that share them.
    """
    if not _known:
        return tensors
    others = [tensor for tensor in tensors if not is_local(tensor)]
    return tensors if process_set.process_set_id and not others else others


def any_of(tensors: list[Tensor], process_set: ProcessSet) -> bool:
    """Test whether some of the tensors differ between the ranks of the set."""
    return len(replicated(tensors, process_set)) < len(tensors)


def any_in(optimizer: Optimizer | None, process_set: ProcessSet) -> bool:
    return bool(_known) and any_of(parameters_of(optimizer), process_set)


def mark_aliases(tensors: Iterable[Tensor]) -> None:
    """Mark the entries of a `state_dict()` that are views of local tensors."""
    addresses = {tensor.data_ptr() for tensor in _known.values() if has_own_memory(tensor)} - {0}
    mark(t for t in tensors if addresses and has_own_memory(t) and t.data_ptr() in addresses)
