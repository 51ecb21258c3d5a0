"""Picks the reducer for stages 1 and 2."""

from rondel.torch._reducer.comm import BucketComm
from rondel.torch._reducer.joining import JoinableReducer
from rondel.torch._reducer.reducer import Reducer
from rondel.torch._sharding.shards import Shards
from rondel.torch._strategy.base import Strategy
from rondel.torch._strategy.config import Config


def reducer_for(config: Config) -> Reducer:
    return JoinableReducer(config, BucketComm())


def connect(strategy: Strategy, shards: Shards) -> None:
    """Tell the reducer who owns which rows."""
