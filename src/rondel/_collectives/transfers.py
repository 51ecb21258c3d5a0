"""Messages from one rank to another. Each travels in the pair of its two ranks."""

from functools import partial
from typing import Any

from rondel import _core
from rondel._arrays.adapter import Array, ArrayAdapter
from rondel._collectives import handles, ops, specs
from rondel._core import Kind
from rondel._runtime import world
from rondel._runtime.process_sets import ProcessSet, ranks_of, title_of, to_group_rank


def transfer(
    adapter: ArrayAdapter,
    array: Array,
    peer: int,
    name: str | None,
    process_set: ProcessSet,
    *,
    sends: bool,
    wait: bool = True,
) -> Any:
    """Send the array to `peer`, or receive into it. Messages with one name keep their order."""
    argument = "dst" if sends else "src"
    peer, own = ranks_of(process_set)[to_group_rank(process_set, peer, argument)], world.rank()
    if peer == own:
        raise ValueError(f"{argument} is {peer}, which is this rank itself")
    sender, receiver = (own, peer) if sends else (peer, own)
    title = _title(name, f"rank {sender}", receiver, process_set)
    source = adapter.dense(array, writes=not sends)
    spec = specs.movement(Kind.TRANSFER, adapter, source.dtype, int(sender > receiver))

    def finish(operation: _core.Handle) -> Array:
        if not sends and source is not array:
            adapter.store(array, source)
        return None if sends else array

    pair, shape = world.current().groups.pair(peer), source.shape
    return ops.start(pair, None, spec, title, shape, adapter, source, source, finish, wait=wait)


def start_receiving_from_any(
    adapter: ArrayAdapter, array: Array, name: str | None, process_set: ProcessSet
) -> int:
    """Start to receive the first message with this name. The result is the rank of its sender."""
    own, groups = world.rank(), world.current().groups
    peers = [rank for rank in ranks_of(process_set) if rank != own]
    if not peers:
        raise ValueError("there is no other rank to receive from")
    title = _title(name, "any rank", own, process_set)
    dense = adapter.dense(array, writes=True)
    spec = partial(specs.movement, Kind.TRANSFER, adapter, dense.dtype)
    senders = [
        (groups.pair(peer), spec(int(peer > own)), _title(name, f"rank {peer}", own, process_set))
        for peer in peers
    ]

    def finish(operation: _core.Handle) -> int:
        if dense is not array:
            adapter.store(array, dense)
        return operation.source

    address, stream = adapter.address(dense), adapter.stream(dense)
    operation = _core.receive_from_any(senders, title, dense.shape, address, dense, stream)
    current = None if stream is None else partial(adapter.stream, dense, like=stream)
    return handles.register(operation, finish, None, current)


def _title(name: str | None, sender: str, receiver: int, process_set: ProcessSet) -> str:
    if not isinstance(name, str | None):
        raise TypeError(f"name must be a string or None, not {name!r}")
    title = ("" if name is None else f'"{name}" ') + f"from {sender} to rank {receiver}"
    return f"{title} in {title_of(process_set)}" if process_set.process_set_id else title
