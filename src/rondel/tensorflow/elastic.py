"""Elastic training: states for TensorFlow's variables and for Keras's models."""

from collections.abc import Iterable
from typing import Any

from rondel._elastic.run import run
from rondel._frameworks.tensorflow import COLLECTIVES, NO_SESSIONS
from rondel._functional.variables_state import VariablesState
from rondel.keras.elastic import KerasState as TensorFlowKerasState
from rondel.tensorflow.functions import refuse_session

__all__ = ["TensorFlowKerasState", "TensorFlowState", "run"]


class TensorFlowState(VariablesState):
    """A list of variables, which are restored in place, and any further keywords."""

    _collectives = COLLECTIVES

    def __init__(
        self, variables: Iterable[Any] | None = None, session: None = None, **kwargs: Any
    ) -> None:
        refuse_session(session)
        if variables is None:
            raise ValueError(f"TensorFlowState needs its variables. {NO_SESSIONS}")
        self.variables = list(variables)
        super().__init__(**kwargs)

    def _variables(self) -> list[Any]:
        return self.variables
