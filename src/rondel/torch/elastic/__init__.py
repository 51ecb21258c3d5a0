"""Training that survives the loss of a rank, and grows or shrinks.

@hvd.elastic.run
def train(state):
    for state.step in range(state.step, steps):
        ...
        state.commit()
"""

from rondel._elastic.run import run
from rondel._elastic.state import ObjectState, State
from rondel.torch.elastic.sampler import ElasticSampler
from rondel.torch.elastic.state import TorchState

__all__ = ["ElasticSampler", "ObjectState", "State", "TorchState", "run"]
