"""The names that `rondel.jax`, `rondel.keras` and `rondel.tensorflow` have in common."""

from rondel._collectives.objects import allgather_object as allgather_object
from rondel._collectives.objects import broadcast_object as broadcast_object
from rondel._errors import MismatchError as MismatchError
from rondel._errors import PeerError as PeerError
from rondel._errors import RondelError as RondelError
from rondel._errors import StallError as StallError
from rondel._interface.basics import *  # noqa: F403
from rondel._runtime.world import describe as describe
from rondel._training.sampler import ShardSampler as ShardSampler
