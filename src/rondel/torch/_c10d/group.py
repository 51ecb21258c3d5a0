"""torch's `ProcessGroup`, whose methods are Rondel's collectives on a private process set.

torch counts roots and peers within the group, and Rondel within the job. The methods' names and
arguments are torch's, and its C++ calls them too.
"""

import datetime
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor

from rondel import _core
from rondel._collectives import grouped, handles, ops, rooted, transfers
from rondel._collectives.specs import ReduceOp
from rondel._core import Kind
from rondel._errors import MismatchError, StallError
from rondel._runtime.process_sets import group_of
from rondel.torch import _internals
from rondel.torch._c10d.bare_group import BareGroup
from rondel.torch._c10d.buffers import Target, flat
from rondel.torch._c10d.work import Finish, Lane, Receive, Work
from rondel.torch._comm import fast_path, sparse
from rondel.torch._comm.tensors import ADAPTER

_PLAIN_OPS = {
    dist.ReduceOp.SUM: ReduceOp.Sum,
    dist.ReduceOp.AVG: ReduceOp.Average,
    dist.ReduceOp.MIN: ReduceOp.Min,
    dist.ReduceOp.MAX: ReduceOp.Max,
    dist.ReduceOp.PRODUCT: ReduceOp.Product,
    dist.ReduceOp.BAND: ReduceOp.BitwiseAnd,
    dist.ReduceOp.BOR: ReduceOp.BitwiseOr,
    dist.ReduceOp.BXOR: ReduceOp.BitwiseXor,
}
_OPS = _PLAIN_OPS | {dist.ReduceOp.PREMUL_SUM: ReduceOp.Sum}
_SHORTEST = datetime.timedelta(microseconds=1)
_BARRIER = _core.CollectiveSpec(Kind.BARRIER, in_order=True)
_allreduce = fast_path.native(Kind.ALLREDUCE, in_place=True).run_flat
_broadcast = fast_path.native(Kind.BROADCAST, in_place=True).run_flat


class RondelGroup(BareGroup):
    def allreduce(self, tensors: Any, opts: Any = None, timeout: Any = None) -> Work | None:
        """As with NCCL, a blocking call may have no work. Microseconds count on that path."""
        lane = self._lane((tensors := _listed(tensors))[0])
        if type(opts) is dist.AllreduceOptions and not (opts.asyncOp or lane.works):
            op, group = _PLAIN_OPS.get(cast(Any, opts.reduceOp).op), group_of(lane.members)
            is_plain = op is not None and len(tensors) == 1
            limit = self._limit(opts)
            if is_plain and _allreduce(group, tensors[0], op, self._algorithm, limit, lane):
                return None
        op = getattr(opts, "reduceOp", opts)
        if tensors[0].is_sparse:
            return self._allreduce_sparse(lane, tensors, _op(op), opts)
        targets = [Target([tensor]) for tensor in tensors]
        rows = [_premultiplied(target.row, op, in_place=True) for target in targets]
        options: Any = {"op": _op(op), "process_set": lane.members, "in_place": True}
        if len(rows) == 1:
            call = ops.allreduce(ADAPTER, rows[0], wait=False, **options)
        else:
            call = grouped.start_allreduce(rows, **options)
        return self._work(lane, [call], tensors, opts, targets)

    allreduce_coalesced = allreduce

    def _allreduce_sparse(self, lane: Lane, tensors: list[Tensor], op: int, opts: Any) -> Work:
        def finish(totals: list[Tensor]) -> None:
            for tensor, total in zip(tensors, totals, strict=True):
                with torch.no_grad():
                    tensor.copy_(total)

        calls = [sparse.start(tensor, None, op, lane.members) for tensor in tensors]
        return self._work(lane, calls, tensors, opts, finish=finish)

    def reduce(self, tensors: Any, opts: Any, op: Any = None, timeout: Any = None) -> Work:
        (tensor,) = tensors = _listed(tensors)
        root, op = getattr(opts, "rootRank", opts), getattr(opts, "reduceOp", op)
        lane, targets = self._lane(tensor), [Target([tensor])] if root == self._rank else []
        out = targets[0].row if targets else None
        call = self._reduce(lane, flat([tensor]) if out is None else out, root, op, out)
        return self._work(lane, [call], tensors, opts, targets)

    def _reduce(self, lane: Lane, row: Tensor, root: int, op: Any, out: Tensor | None) -> int:
        options = self._ranks[root], None, _op(op), 1.0, 1.0, lane.members
        return rooted.reduce(ADAPTER, _premultiplied(row, op), *options, out=out, wait=False)

    def broadcast(self, tensors: Any, opts: Any = None, timeout: Any = None) -> Work | None:
        (tensor,) = tensors = _listed(tensors)
        lane, root = self._lane(tensor), getattr(opts, "rootRank", opts or 0)
        if type(opts) is dist.BroadcastOptions and not (opts.asyncOp or lane.works):
            group = group_of(lane.members)
            if _broadcast(group, tensor, root, None, self._limit(opts), lane):
                return None
        targets = [] if root == self._rank else [Target([tensor])]
        row, place = targets[0].row if targets else flat([tensor]), self._ranks[root]
        call = ops.broadcast(ADAPTER, row, place, None, lane.members, in_place=True, wait=False)
        return self._work(lane, [call], tensors, opts, targets)

    def barrier(self, opts: Any = None, timeout: Any = None) -> Work:
        operation = group_of(self._members).start(_BARRIER, None, (0,), 0, 0, None, wait=False)
        call = handles.register(operation, lambda _: None, None, None)
        work = self._work(self._lanes[0], [call], [], opts)
        for earlier in [one for lane in self._lanes[1:] for one in list(lane.works)[-1:]]:
            work.absorb(earlier)
        return work

    def monitored_barrier(self, timeout: Any = None, wait_all_ranks: bool = False) -> None:  # noqa: FBT001, FBT002
        """Any of Rondel's barriers names all late ranks. A timeout of zero waits for nobody."""
        try:
            self.barrier().wait(None if timeout is None else max(timeout, _SHORTEST))
        except StallError as error:
            raise StallError(f"Rank {self._rank} timed out in monitoredBarrier: {error}") from None

    def allgather(self, outputs: Any, inputs: Any, opts: Any = None, timeout: Any = None) -> Work:
        lists = [outputs] if isinstance(inputs, Tensor) else outputs
        return self._allgather(lists, _listed(inputs), lists[0], opts)

    def allgather_coalesced(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        results = [tensor for of_one_rank in outputs for tensor in of_one_rank]
        return self._allgather(list(zip(*outputs, strict=True)), inputs, results, opts)

    def all_gather_single_coalesced(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        for output, own in zip(outputs, inputs, strict=True):
            self._require_whole(output, own, "output", "input")
        return self._allgather([[output] for output in outputs], inputs, outputs, opts)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self.all_gather_single_coalesced([output], [input], opts)

    def _allgather(
        self, lists: Sequence[Sequence[Tensor]], inputs: list[Tensor], results: Any, opts: Any
    ) -> Work:
        """Each input has a list of outputs: one for each rank, or one for all."""
        lane, targets = self._lane(inputs[0]), [Target(outputs) for outputs in lists]
        calls, checks = [], []
        for outputs, target, own in zip(lists, targets, inputs, strict=True):
            sizes = self._sizes(outputs) if len(outputs) > 1 else [own.numel()] * self.size()
            rows: list[int] = []
            options: Any = {"out": target.row, "rows": rows, "equal_rows": len(set(sizes)) == 1}
            calls.append(
                ops.allgather(ADAPTER, flat([own]), None, lane.members, wait=False, **options)
            )
            checks.append((rows, sizes))
        return self._work(lane, calls, list(results), opts, targets, self._checking(checks))

    def gather(self, outputs: Any, inputs: Any, opts: Any, timeout: Any = None) -> Work:
        root = getattr(opts, "rootRank", opts)
        lists = ([outputs] if isinstance(inputs, Tensor) else outputs)[: root == self._rank]
        rows: list[int] = []
        targets, checks = list(map(Target, lists)), [(rows, self._sizes(one)) for one in lists]
        options: Any = {"out": targets[0].row if targets else None, "rows": rows, "wait": False}
        own, place = flat(_listed(inputs)), self._ranks[root]
        lane = self._lane(own)
        call = rooted.gather(ADAPTER, own, place, None, lane.members, equal_rows=True, **options)
        return self._work(
            lane, [call], lists[0] if lists else [], opts, targets, self._checking(checks)
        )

    def scatter(self, outputs: Any, inputs: Any, opts: Any, timeout: Any = None) -> Work:
        root, target = getattr(opts, "rootRank", opts), Target(_listed(outputs))
        lane, row, sizes = self._lane(target.row), target.row[:0], None
        if root == self._rank:
            parts = inputs if isinstance(outputs, Tensor) else inputs[0]
            row, sizes = flat(parts), self._sizes(parts)
        call = rooted.scatter(
            ADAPTER, row, self._ranks[root], sizes, None, lane.members, out=target.row, wait=False
        )
        return self._work(lane, [call], _listed(outputs), opts, [target])

    def reduce_scatter(self, outputs: Any, inputs: Any, opts: Any = None, **_: Any) -> Work:
        (parts,) = [inputs] if isinstance(outputs, Tensor) else inputs
        (output,) = _listed(outputs)
        if len(set(self._sizes(parts))) == 1:
            return self.reduce_scatter_single(output, flat(parts), opts)
        op, lane, target = getattr(opts, "reduceOp", opts), self._lane(output), Target([output])
        rows = [flat([part]) for part in parts]
        calls = [self._reduce(lane, row, root, op, target.row) for root, row in enumerate(rows)]
        return self._work(lane, calls, [output], opts, [target])

    def reduce_scatter_single_coalesced(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        op, targets = getattr(opts, "reduceOp", opts), [Target([output]) for output in outputs]
        for output, own in zip(outputs, inputs, strict=True):
            self._require_whole(own, output, "input", "output")
        lane = self._lane(inputs[0])
        options: Any = {"op": _op(op), "process_set": lane.members, "wait": False}
        calls = [
            ops.reducescatter(ADAPTER, _premultiplied(flat([own]), op), out=target.row, **options)
            for target, own in zip(targets, inputs, strict=True)
        ]
        return self._work(lane, calls, outputs, opts, targets)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    def alltoall(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        return self._alltoall(outputs, inputs, self._sizes(outputs), self._sizes(inputs), opts)

    def all_to_all_single(
        self, output: Tensor, input: Tensor, received: Any, sent: Any, opts: Any = None
    ) -> Work:
        sizes = self._split(output, received, "output"), self._split(input, sent, "input")
        return self._alltoall([output], [input], *sizes, opts)

    def _alltoall(
        self, outputs: Any, inputs: Any, received: list[int], sent: list[int], opts: Any
    ) -> Work:
        lane, target, rows = self._lane(inputs[0]), Target(outputs), list[int]()
        call = ops.alltoall(
            ADAPTER, flat(inputs), sent, None, lane.members, out=target.row, rows=rows, wait=False
        )
        return self._work(lane, [call], outputs, opts, [target], self._checking([(rows, received)]))

    # Releases before 2.13 call the methods by these names.
    _allgather_base, allgather_into_tensor_coalesced = (
        all_gather_single,
        all_gather_single_coalesced,
    )
    _reduce_scatter_base, alltoall_base = reduce_scatter_single, all_to_all_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced

    # Messages between two ranks.

    def send(self, tensors: list[Tensor], peer: int, tag: int = 0) -> Work:
        place, name = self._ranks[peer], _name(tag)
        call = transfers.transfer(
            ADAPTER, flat(tensors), place, name, self._members, sends=True, wait=False
        )
        return self._batched(Work([call], tensors, self._timeout, None))

    def recv(self, tensors: list[Tensor], peer: int, tag: int = 0) -> Work:
        target, place = Target(tensors), self._ranks[peer]
        call = transfers.transfer(
            ADAPTER, target.row, place, _name(tag), self._members, sends=False, wait=False
        )
        return self._receive(call, tensors, target, lambda _: peer)

    def recv_anysource(self, tensors: list[Tensor], tag: int = 0) -> Work:
        target = Target(tensors)
        call = transfers.start_receiving_from_any(ADAPTER, target.row, _name(tag), self._members)
        return self._receive(call, tensors, target, self._ranks.index)

    def _receive(
        self, call: int, tensors: list[Tensor], target: Target, source_of: Callable[[Any], int]
    ) -> Work:
        def finish(results: list[Any]) -> int:
            if target.is_copy:
                target.store()
            return source_of(results[0])

        return self._batched(Receive([call], tensors, self._timeout, None, finish))

    # These methods check the tensors' sizes.

    def _sizes(self, tensors: Sequence[Tensor]) -> list[int]:
        if len(tensors) != len(self._ranks):
            raise ValueError(
                f"the list has {len(tensors)} tensors, but must have {self.size()}: one a rank"
            )
        return [tensor.numel() for tensor in tensors]

    def _split(self, tensor: Tensor, rows: Sequence[int], what: str) -> list[int]:
        """Return how many elements belong to each rank."""
        length, ranks = len(tensor), len(self._ranks)
        counts = list(rows) or [length // ranks] * ranks
        if len(counts) != ranks or sum(counts) != length or min(counts) < 0:
            how = f"as {list(rows)}" if rows else "equally"
            raise ValueError(f"cannot split the {what}'s {length} rows {how} among {ranks} ranks")
        return [count * tensor.shape[1:].numel() for count in counts]

    def _require_whole(self, whole: Tensor, part: Tensor, *names: str) -> None:
        if whole.numel() != len(self._ranks) * part.numel():
            raise ValueError(
                f"the {names[0]} has {whole.numel()} elements, but must have {self.size()} times "
                f"the {names[1]}'s {part.numel()}"
            )

    def _checking(self, checks: Sequence[tuple[list[int], list[int]]]) -> Finish:
        """Each check is how many elements will have come from each rank, and how many should."""

        def check(_: object) -> None:
            for came, expected in checks:
                for rank, count, room in zip(self._ranks, came, expected, strict=True):
                    if count != room:
                        raise MismatchError(
                            f"rank {rank} has sent {count} elements, but rank "
                            f"{self._ranks[self._rank]} expected {room} from it.\nEach rank's "
                            "output sizes must be the other ranks' input sizes."
                        )

        return check


def _listed(tensors: Tensor | list[Tensor]) -> list[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else tensors


def _op(op: Any) -> int:
    return ReduceOp.Sum if op is None else _OPS[getattr(op, "op", op)]


def _premultiplied(row: Tensor, op: Any, *, in_place: bool = False) -> Tensor:
    """Each rank may have a factor of its own, so the core cannot apply it."""
    if getattr(op, "op", None) != dist.ReduceOp.PREMUL_SUM:
        return row
    factor = _internals.factor_of(op)
    return _internals.data_of(row).mul_(factor) if in_place else row * factor


def _name(tag: int) -> str | None:
    return f"tag {tag}" if tag else None


for _method in vars(RondelGroup).values():
    if callable(_method) and hasattr(_method, "__code__"):
        _internals.not_traced(_method)
