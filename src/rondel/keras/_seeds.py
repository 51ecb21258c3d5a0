"""The random state from which a model's layers draw, as dropout does. Each rank has its own."""

from typing import Any

import numpy as np

from rondel._elastic.commits import store
from rondel.keras import _internals
from rondel.keras._backend import BACKEND


def of(model: Any) -> dict[str, np.ndarray]:
    if not (variables := _internals.seed_variables(model)):
        return {}
    seeds = {"layers": np.array(list(map(_internals.to_numpy, variables)), np.int64)}
    return seeds | {name: one.get_state().numpy() for name, one in _torchs_generators().items()}


def assign(model: Any, seeds: dict[str, np.ndarray]) -> None:
    variables, states = _internals.seed_variables(model), seeds["layers"]
    if len(variables) != len(states):
        store.say(
            f"the commit has the seeds of {len(states)} layers, but the model has "
            f"{len(variables)} that draw, so they keep their own."
        )
        return
    for variable, state in zip(variables, states, strict=True):
        variable.assign(state.astype(variable.dtype))
    for name, generator in _torchs_generators().items():
        if name in seeds:
            generator.set_state(generator.get_state().new_tensor(seeds[name]))


def _torchs_generators() -> dict[str, Any]:
    """On torch, a layer that was given no seed draws from torch's own generator."""
    if BACKEND != "torch":
        return {}
    import torch

    generators = {"torch": torch.default_generator}
    if torch.cuda.is_initialized():
        generators["torch on cuda"] = torch.cuda.default_generators[torch.cuda.current_device()]
    return generators
