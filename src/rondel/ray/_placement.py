"""This module gets the actors of a job from Ray, and gives them back."""

import collections
import contextlib
import os
import secrets
from typing import Any, NamedTuple

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from rondel._run import seating
from rondel.ray import _calls
from rondel.ray._worker import Worker


class Demand(NamedTuple):
    workers: int
    hosts: int | None
    """If this number is given, each of so many nodes gets an equal share of the workers."""
    cpus: float
    gpus: float
    use_current_group: bool

    @property
    def per_bundle(self) -> int:
        return self.workers // self.hosts if self.hosts else 1

    def bundles(self) -> list[dict[str, float]]:
        bundle = {"CPU": self.cpus * self.per_bundle, "GPU": self.gpus * self.per_bundle}
        return [{k: v for k, v in bundle.items() if v} for _ in range(self.hosts or self.workers)]

    def __str__(self) -> str:
        spread = f", {self.per_bundle} on each of {self.hosts} nodes" if self.hosts else ""
        return f"{self.workers} workers with {self.cpus:g} CPUs and {self.gpus:g} GPUs each{spread}"


class Placement:
    def __init__(self, demand: Demand) -> None:
        self.actors: list[Any] = []
        self.statuses: list[Any] = []
        """These are the statuses of the relays that may still be running, in order."""
        self._demand, self._pid = demand, os.getpid()
        self._own_group: Any = None

    def acquire(self, seconds: float) -> seating.Seating:
        """Start the actors, and put them in the order of their ranks."""
        demand = self._demand
        group = ray.util.get_current_placement_group() if demand.use_current_group else None
        if group is None:
            strategy = "STRICT_SPREAD" if demand.hosts else "PACK"
            group = self._own_group = ray.util.placement_group(demand.bundles(), strategy)
            if not group.wait(seconds):
                raise self._shortage(seconds)
        # An idle worker of Ray's may have run other tasks, and have started CUDA or Rondel. No such
        # worker has this environment, so Ray starts new processes.
        fresh = {"env_vars": {"_RONDEL_EXECUTOR": secrets.token_hex(8)}}
        actor_class: Any = ray.remote(Worker)
        for index in range(demand.workers):
            bundle = index // demand.per_bundle if self._own_group else -1
            options = actor_class.options(
                num_cpus=demand.cpus,
                num_gpus=demand.gpus,
                max_restarts=0,
                runtime_env=fresh,
                scheduling_strategy=PlacementGroupSchedulingStrategy(
                    group, bundle, placement_group_capture_child_tasks=False
                ),
            )
            self.actors.append(options.remote())
        calls = [actor.attempt.remote(Worker.locate, ()) for actor in self.actors]
        try:
            found = _calls.gather(calls, [f"worker {i}" for i in range(len(calls))], seconds)
        except _calls.Late:
            raise self._shortage(seconds) from None
        counts = list(collections.Counter(node for node, _ in found).values())
        if demand.hosts and counts != [demand.per_bundle] * demand.hosts:
            raise ValueError(
                f"the job needs {demand}, but the current placement group's nodes got {counts}. "
                "Give num_workers, or use_current_placement_group=False."
            )
        seats = seating.Seating([site for _, site in found])
        self.actors = [self.actors[index] for index in seats.order]
        return seats

    def release(self) -> None:
        actors, group, self.actors, self._own_group = self.actors, self._own_group, [], None
        self.statuses = []
        if ray.is_initialized():  # Any call would start a new Ray.
            _release([], actors, group)

    def abandon(self) -> None:
        """The executor is gone, but its caller may still want the results of `run_remote`."""
        if not self.actors or os.getpid() != self._pid or not ray.is_initialized():
            return
        with contextlib.suppress(Exception):  # The actors may be those of an earlier `ray.init`.
            if _calls.are_done(self.statuses):
                self.release()
            else:
                _calls.beside_caller(_release).remote(self.statuses, self.actors, self._own_group)

    def _shortage(self, seconds: float) -> TimeoutError:
        def amounts(resources: dict[str, float]) -> str:
            return f"{resources.get('CPU', 0):g} CPUs and {resources.get('GPU', 0):g} GPUs"

        source = "Ray" if self._own_group else "the current placement group"
        return TimeoutError(
            f"{source} has not given {self._demand}, within {seconds:g} s. The cluster has "
            f"{amounts(ray.cluster_resources())}, of which {amounts(ray.available_resources())} "
            "are free. Ask for less, or raise placement_group_timeout_s if nodes are on their way."
        )


def _release(statuses: list[Any], actors: list[Any], group: Any) -> None:
    if statuses:
        ray.wait(statuses, num_returns=len(statuses), fetch_local=False)
    for actor in actors:
        ray.kill(actor)
    if group is not None:
        ray.util.remove_placement_group(group)
