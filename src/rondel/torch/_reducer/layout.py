"""An optimizer's trainable parameters, laid out in buckets."""

import hashlib
from collections.abc import Mapping, Sequence

from rondel.torch._comm import streams
from rondel.torch._reducer import assignment
from rondel.torch._reducer.allreduce import Bucket, Reduction, Slot


class Layout:
    def __init__(
        self,
        title: str,
        slots: Sequence[Slot],
        reduction: Reduction,
        bucket_bytes: int | None,
        groups: Mapping[int, int] | int | None = None,
        seen: Sequence[int] | None = None,
    ) -> None:
        """`seen` lists slots in the order in which a backward pass reached them.

        `groups` says how many buckets to make, or by a parameter's id which one it goes in.
        """
        streams.require_one_gpu((slot.name, slot.parameter) for slot in slots)
        self.slots = slots
        self.parameters = [slot.parameter for slot in slots]
        gpus = {slot.gpu for slot in slots}
        self.gpu = next(iter(gpus - {None}), None)
        self.is_mixed = len(gpus) > 1
        """Some parameters are on the CPU, and some on the GPU."""
        self.seen = seen
        self.index_of = {id(slot.parameter): index for index, slot in enumerate(slots)}
        order = list(dict.fromkeys([*(seen or ()), *reversed(range(len(slots)))]))
        limit = bucket_bytes or assignment.default_bucket_bytes(sum(slot.nbytes for slot in slots))
        if isinstance(groups, int):
            groups = {id(s.parameter): i * groups // len(slots) for i, s in enumerate(slots)}
        chosen = [(slots[i], (groups or {}).get(id(slots[i].parameter))) for i in order]
        places = assignment.plan(
            [
                slot.nbytes if group is None else 0 for slot, group in chosen
            ],  # no size splits a group
            [(slot.dtype, slot.device, slot.gpu, group) for slot, group in chosen],
            limit,
        )

        # The first bucket's signature lists the whole model, so that an error can name the first
        # parameter that differs. The others hold its digest, so that none runs unless all can.
        whole = [*(slot.entry for slot in slots), f"{len(slots)} parameters, bucket_bytes={limit}"]
        digest = hashlib.sha256(repr((whole, order, places)).encode()).hexdigest()[:16]
        self.buckets: list[Bucket] = []
        self.bucket_of = [0] * len(slots)
        for number, members in enumerate(places):
            # Packed end to end, a gradient of odd size would misalign all that follow it.
            members.sort(key=lambda place: slots[order[place]].nbytes % 16 != 0)
            for place in members:
                self.bucket_of[order[place]] = number
            self.buckets.append(
                Bucket(
                    f"gradients of {title}, bucket {number + 1}",
                    [slots[order[place]] for place in members],
                    reduction,
                    [*(whole if number == 0 else ()), f"layout {digest}"],
                )
            )
