"""The ranks that make a call together, and learn of each other's problems."""

from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer

from rondel._collectives.labels import EVERY_RANK_MUST_CALL, Label
from rondel._collectives.objects import allgather_object
from rondel._runtime import world
from rondel._runtime.process_sets import ProcessSet, global_process_set, group_rank, ranks_of


class Participants:
    """Before `init()`, this process is the only participant."""

    def __init__(self, process_set: ProcessSet, call: str) -> None:
        self.name = Label(f"{call}, which every rank must call", remedy=EVERY_RANK_MUST_CALL)
        self.process_set = process_set
        is_alone = not (world.is_initialized() and process_set.included())
        self.ranks = [] if is_alone else ranks_of(process_set)
        self.rank = 0 if is_alone else group_rank(process_set)
        self.count, self.is_first = max(len(self.ranks), 1), self.rank == 0

    @classmethod
    def of(cls, optimizer: Optimizer, call: str) -> "Participants":
        return cls(getattr(optimizer, "process_set", global_process_set), call)

    def gather(self, value: Any) -> list[Any]:
        if self.count == 1:
            return [value]
        return allgather_object(value, self.name, self.process_set)

    def attempt(self, action: Callable[[], object]) -> str | None:
        """Run the action on every rank, and return the problem of the first rank that has one."""
        problem = None
        try:
            action()
        except Exception as error:
            problem = f"{type(error).__name__}: {error}"
        for member, text in enumerate(self.gather(problem)):
            if text:
                return f"on rank {self.ranks[member]}, {text}" if self.count > 1 else text
        return None

    def attempt_on_first(self, action: Callable[[], object]) -> str | None:
        return self.attempt(action if self.is_first else lambda: None)
