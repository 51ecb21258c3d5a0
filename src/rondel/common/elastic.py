"""The elastic state classes, under the module name that Horovod gives them."""

from rondel import _pickles
from rondel._elastic.run import run, run_fn
from rondel._elastic.state import ObjectState, State

__all__ = ["ObjectState", "State", "run", "run_fn"]

_pickles.publish(__name__, __all__)
