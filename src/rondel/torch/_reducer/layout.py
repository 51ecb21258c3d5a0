"""The buckets of one optimizer, in the order in which they are sent."""

from collections.abc import Sequence

from rondel._runtime import world
from rondel._training import assignment
from rondel.torch._comm import streams
from rondel.torch._reducer.bucket import Bucket, GradMeta
from rondel.torch._strategy.config import Config


class BucketLayout:
    """Assigns each gradient to a bucket.

    `ready_order` lists the indices of `metas` in the order in which a pass has reached them.
    Until that order is known, the last parameters go first, as they do in most models.
    """

    def __init__(
        self, config: Config, metas: Sequence[GradMeta], ready_order: Sequence[int] | None = None
    ) -> None:
        streams.require_one_gpu((meta.name, meta.parameter) for meta in metas)
        self.metas, self.ready_order = metas, ready_order
        self.parameters = [meta.parameter for meta in metas]
        self.index_of = {id(parameter): index for index, parameter in enumerate(self.parameters)}
        gpus = {meta.gpu for meta in metas}
        self.gpu = next(iter(gpus - {None}), None)
        self.is_mixed = len(gpus) > 1
        """True if some parameters are on the CPU, and some on the GPU."""

        order = list(dict.fromkeys([*(ready_order or ()), *reversed(range(len(metas)))]))
        total = sum(meta.nbytes for meta in metas)
        # At stage 2, the few buckets that are whole at one time are what gradients cost in memory.
        usual = assignment.default_bucket_bytes(total // 4 if config.shard == 2 else total)
        if (tuning := world.known().tuning) and self.gpu is None:
            tuned = assignment.tuned_bucket_bytes(total, tuning.bucket_bytes)
            usual = min(tuned, usual) if config.shard == 2 else tuned
        self.bucket_bytes = limit = config.bucket_bytes or usual
        sharded = set(map(id, config.parameters())) if config.shard else set()
        kinds = [
            (m.dtype, m.device, m.gpu, id(m.parameter) in sharded and not m.is_sparse)
            for m in metas
        ]
        groups = assignment.group_numbers(list(self.index_of), config.groups)
        plan = assignment.plan(
            [metas[index].nbytes for index in order],
            [kinds[index] for index in order],
            limit,
            [groups[index] for index in order],
        )

        model = [meta.signature for meta in metas]
        model.append(f"{len(metas)} parameters, bucket_bytes={limit}")
        signatures = assignment.signatures(model, (order, plan), len(plan))
        self.buckets: list[Bucket] = []
        self.bucket_of = [0] * len(metas)
        for number, positions in enumerate(plan):
            # Packed end to end, a gradient of odd size would misalign all that follow it.
            members = sorted((order[p] for p in positions), key=lambda i: metas[i].nbytes % 16 != 0)
            for index in members:
                self.bucket_of[index] = number
            own = [metas[index] for index in members]
            self.buckets.append(Bucket(config, number + 1, own, signatures[number]))
