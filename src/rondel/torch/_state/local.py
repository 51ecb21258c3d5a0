"""A local tensor differs from rank to rank on purpose, as an expert or an embedding table may.

Rondel does not broadcast, reduce or compare it. The mark is the attribute that DDP puts on the
tensors which it is told to ignore, so code that was written for DDP needs no change.
"""

from collections.abc import Iterable

from torch import Tensor, nn
from torch.optim import Optimizer

from rondel._runtime.process_sets import ProcessSet
from rondel.torch._comm.parts import has_own_memory
from rondel.torch._comm.tensors import parameters_of

_MARK, _LIST = "_ddp_ignored", "_ddp_params_and_buffers_to_ignore"
_OFFSETS = "_rondel_local_offsets"
"""An attribute of a storage, by which the entries of a `state_dict()` show that they are local."""
_is_used = False


def is_local(tensor: Tensor) -> bool:
    return getattr(tensor, _MARK, False)


def mark(tensors: Iterable[Tensor]) -> None:
    global _is_used
    for tensor in tensors:
        _is_used = True
        setattr(tensor, _MARK, True)
        if has_own_memory(tensor):
            vars(tensor.untyped_storage()).setdefault(_OFFSETS, set()).add(tensor.storage_offset())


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
    if not _is_used:
        return tensors
    others = [tensor for tensor in tensors if not is_local(tensor)]
    return tensors if process_set.process_set_id and not others else others


def any_of(tensors: list[Tensor], process_set: ProcessSet) -> bool:
    """Test whether some of the tensors differ between the ranks of the set."""
    return len(replicated(tensors, process_set)) < len(tensors)


def any_in(optimizer: Optimizer | None, process_set: ProcessSet) -> bool:
    return _is_used and any_of(parameters_of(optimizer), process_set)


def mark_aliases(tensors: Iterable[Tensor]) -> None:
    """Mark the entries of a `state_dict()` that are views of local tensors."""
    dense = filter(has_own_memory, tensors if _is_used else ())
    mark(t for t in dense if t.storage_offset() in vars(t.untyped_storage()).get(_OFFSETS, ()))
