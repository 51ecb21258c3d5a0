"""Picks the reducer for stages 1 and 2."""

from rondel.torch._reducer.comm import BucketComm
from rondel.torch._reducer.joining import JoinableReducer
from rondel.torch._reducer.reducer import Reducer
from rondel.torch._sharding import hosts
from rondel.torch._sharding.partition import PartitioningReducer
from rondel.torch._sharding.shards import Shards
from rondel.torch._sharding.stage1 import ScatteringReducer
from rondel.torch._sharding.stage2 import ShardingReducer
from rondel.torch._strategy.base import Strategy
from rondel.torch._strategy.config import Config


def reducer_for(config: Config) -> Reducer:
    if config.shard == 2:
        return ShardingReducer(config)
    # In shared memory, whole gradients cost less than it would to keep track of partial ones.
    is_worth_it = hosts.uses_network(config.process_set) and not config.shard_within_hosts
    if is_worth_it and config.algorithm == "auto" and not config.waits_in_step:
        return ScatteringReducer(config)
    return JoinableReducer(config, BucketComm())


def connect(strategy: Strategy, shards: Shards) -> None:
    """Tell the reducer who owns which rows."""
    if isinstance(strategy, PartitioningReducer):
        strategy.connect(shards)
