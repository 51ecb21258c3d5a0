"""The sampler, as one of torch's."""

from torch.utils.data import Sampler

from rondel._training import sampler
from rondel.torch import _internals


class ShardSampler(sampler.ShardSampler, Sampler[int]):
    __doc__ = sampler.ShardSampler.__doc__

    def _has_prefetching_reader(self) -> bool:
        return _internals.is_prefetching()
