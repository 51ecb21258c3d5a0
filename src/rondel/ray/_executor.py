"""`RayExecutor` checks its arguments, and takes a job from its start to its end."""

import contextlib
import dataclasses
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NoReturn, TypeVar

import ray

from rondel import _checks
from rondel._errors import RondelError
from rondel._run import seat, seating
from rondel.launch import arguments
from rondel.ray import _calls
from rondel.ray._placement import Demand, Placement
from rondel.ray._worker import Worker

_Result = TypeVar("_Result")
_EXIT_SECONDS = 10.0
"""After leaving the job, a worker gets so many seconds for its exit handlers."""


@dataclasses.dataclass
class Settings:
    timeout_s: float
    placement_group_timeout_s: float
    nics: Iterable[str] | str | None


class RayExecutor:
    """A job whose ranks are actors of Ray's. They last from `start` to `shutdown`.

    Give `num_workers`, which packs them on few nodes, or `num_hosts` with `num_workers_per_host`.
    Inside a placement group, as in a trial of Ray Tune, the workers use that group, unless
    `use_current_placement_group` is false. The arguments from `min_workers` on are for Horovod's
    elastic jobs, and are refused.
    """

    @classmethod
    def create_settings(
        cls,
        timeout_s: float = 30,
        ssh_identity_file: str | None = None,
        ssh_str: str | None = None,
        placement_group_timeout_s: float = 100,
        nics: Iterable[str] | str | None = None,
    ) -> Settings:
        """Ray gets `placement_group_timeout_s` to give the workers, and they `timeout_s` to meet.

        `nics` names the interfaces or subnets that the ranks may use.
        """
        if ssh_identity_file is not None or ssh_str is not None:
            raise ValueError(
                "Ray starts the workers, with no ssh, so leave out ssh_identity_file and ssh_str"
            )
        return Settings(
            arguments.seconds(timeout_s, "timeout_s"),
            arguments.seconds(placement_group_timeout_s, "placement_group_timeout_s"),
            seating.interfaces(nics),
        )

    def __init__(
        self,
        settings: Settings | None = None,
        num_workers: int | None = None,
        num_hosts: int | None = None,
        num_workers_per_host: int = 1,
        cpus_per_worker: float = 1,
        use_gpu: bool = False,  # noqa: FBT001, FBT002
        gpus_per_worker: float | None = None,
        use_current_placement_group: bool = True,  # noqa: FBT001, FBT002
        min_workers: int | None = None,
        max_workers: int | None = None,
        reset_limit: int | None = None,
        cooldown_range: Sequence[int] | None = None,
        elastic_timeout: float = 600,
        override_discovery: bool = True,  # noqa: FBT001, FBT002
    ) -> None:
        elastic = {
            "min_workers": min_workers is not None,
            "max_workers": max_workers is not None,
            "reset_limit": reset_limit is not None,
            "cooldown_range": cooldown_range is not None,
            "elastic_timeout": elastic_timeout != 600,
            "override_discovery": not override_discovery,
        }
        if name := next(filter(elastic.get, elastic), None):
            raise seating.elastic_refusal(name)
        if not isinstance(settings, Settings | None):
            raise TypeError(f"settings must come from create_settings(), but is {settings!r}")
        if (num_workers is None) == (num_hosts is None):
            raise ValueError("give either num_workers or num_hosts")
        if num_hosts is not None:
            num_hosts = _checks.count("num_hosts", num_hosts)
            num_workers = num_hosts * _checks.count("num_workers_per_host", num_workers_per_host)
        elif num_workers_per_host != 1:
            raise ValueError("num_workers_per_host goes with num_hosts, not with num_workers")
        if not _checks.flag("use_gpu", use_gpu) and gpus_per_worker:
            raise ValueError("gpus_per_worker needs use_gpu=True")
        gpus = 1 if gpus_per_worker is None else gpus_per_worker
        self.settings = settings or self.create_settings()
        self._demand = Demand(
            _checks.count("num_workers", num_workers),
            num_hosts,
            _amount("cpus_per_worker", cpus_per_worker, may_be_zero=use_gpu),
            _amount("gpus_per_worker", gpus) if use_gpu else 0,
            _checks.flag("use_current_placement_group", use_current_placement_group),
        )
        self._placement = Placement(self._demand)
        # At exit, Ray frees all that the job holds.
        weakref.finalize(self, self._placement.abandon).atexit = False
        self._names: list[str] = []
        self._as_horovod = False
        self._unawaited: list[Any] = []
        """These are the actors' calls for the latest `run_remote`."""

    def start(
        self,
        executable_cls: type | None = None,
        executable_args: Iterable[Any] | None = None,
        executable_kwargs: Mapping[str, Any] | None = None,
        extra_env_vars: Mapping[str, Any] | None = None,
    ) -> None:
        """Start the workers. Each makes an object of `executable_cls`, for `execute`."""
        if self._placement.actors:
            raise RondelError("the workers are running already: call shutdown() first")
        if executable_cls is None and (executable_args or executable_kwargs):
            raise ValueError("executable_args and executable_kwargs need an executable_cls")
        chosen = seating.chosen(extra_env_vars, "extra_env_vars")
        terms = seat.Terms(seating.interfaces(self.settings.nics), chosen)
        self._as_horovod, self._unawaited = terms.as_horovod, []
        if not ray.is_initialized():
            ray.init()
        with self._ending_on_failure():
            self._meet(terms, self._placement.acquire(self.settings.placement_group_timeout_s))
            if executable_cls is not None:
                given = _arguments(executable_args, executable_kwargs)
                self._call(Worker.build, executable_cls, *given)

    def run(
        self,
        fn: Callable[..., _Result],
        args: Iterable[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
        callbacks: Sequence[Callable[..., Any]] | None = None,
    ) -> list[_Result]:
        """Call `fn(*args, **kwargs)` on all ranks, and return the results by rank.

        If it raises on a rank, the workers are ended, and that exception is raised here.
        """
        _refuse_callbacks(callbacks)
        return self._call(Worker.run, _function(fn), *_arguments(args, kwargs))

    def run_remote(
        self,
        fn: Callable[..., Any],
        args: Iterable[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
    ) -> list[Any]:
        """Start what `run` does, and return each rank's `ObjectRef`. They are ready together."""
        calls = self._unawaited = self._submit(Worker.run, _function(fn), *_arguments(args, kwargs))
        relay = _calls.beside_caller(_calls.relay, len(calls) + 1)
        *results, status = relay.remote(
            calls, self._names, self._actors(), as_horovod=self._as_horovod
        )
        running = [one for one in self._placement.statuses if not _calls.are_done([one])]
        self._placement.statuses = [*running, status]
        return results

    def execute(
        self, fn: Callable[[Any], _Result], callbacks: Sequence[Callable[..., Any]] | None = None
    ) -> list[_Result]:
        """Do as `run` does, but pass `fn` each rank's object of `executable_cls`."""
        _refuse_callbacks(callbacks)
        return self._call(Worker.execute, _function(fn))

    def execute_single(self, fn: Callable[[Any], _Result]) -> _Result:
        """Call `fn` with rank 0's object, on that rank alone. An exception ends no worker."""
        call = self._actors()[0].attempt.remote(Worker.execute_alone, [_function(fn)])
        with self._ending_on_failure():  # After an interrupt, rank 0 would still be busy.
            ray.wait([call], fetch_local=False)
        return _calls.gather([call], self._names, on_loss=self._placement.release)[0]

    def shutdown(self) -> None:
        """End the workers, and free their resources. `start` may follow again.

        Idle workers first leave the job, which raises if their weights have drifted apart.
        """
        try:
            if self._placement.actors and ray.is_initialized() and self._is_idle():
                _calls.gather(self._submit(Worker.leave), self._names, self.settings.timeout_s)
                exits = [actor.__ray_terminate__.remote() for actor in self._placement.actors]
                ray.wait(exits, num_returns=len(exits), timeout=_EXIT_SECONDS)
        except _calls.Late as late:
            seconds = self.settings.timeout_s
            raise TimeoutError(f"{late} did not leave the job in {seconds:g} s") from None
        finally:
            self._placement.release()

    def _meet(self, terms: seat.Terms, seats: seating.Seating) -> None:
        actors, seconds = self._placement.actors, self.settings.timeout_s
        self._names = [seats.name(rank) for rank in range(len(actors))]
        try:
            call = actors[0].attempt.remote(Worker.open_venue, [terms, seats.peers()])
            (venue,) = _calls.gather([call], self._names, seconds)
            places = [seats.variables(rank, venue) for rank in range(len(actors))]
            calls = [
                actor.attempt.remote(Worker.meet, [terms, place, self._demand.cpus])
                for actor, place in zip(actors, places, strict=True)
            ]
            _calls.gather(calls, self._names, seconds)
        except _calls.Late as late:
            raise TimeoutError(
                f"{late} did not meet the other ranks within {seconds:g} s (timeout_s). Let the "
                "nodes reach each other on any port, or name an interface in nics."
            ) from None

    def _actors(self) -> list[Any]:
        if not self._placement.actors:
            raise RondelError("no workers are running: call start(), also after a failure")
        return self._placement.actors

    def _submit(self, action: Callable[..., Any], *given: Any) -> list[Any]:
        actors = self._actors()
        shared = ray.put(given)  # Large arguments are pickled once, and reach each node once.
        return [actor.attempt.remote(action, shared) for actor in actors]

    def _call(self, action: Callable[..., Any], *given: Any) -> list[Any]:
        calls = self._submit(action, *given)
        with self._ending_on_failure():
            return _calls.gather(calls, self._names)

    def _is_idle(self) -> bool:
        """A call of `run_remote` may still be running, or may have ended the workers."""
        if not _calls.are_done(self._unawaited, 0.1):
            return False
        try:
            ray.get(self._placement.statuses, timeout=self.settings.timeout_s)
        except ray.exceptions.GetTimeoutError:
            pass  # The ranks have returned, and only their results are still on the way.
        except Exception:
            return False
        return True

    @contextlib.contextmanager
    def _ending_on_failure(self) -> Iterator[None]:
        """The other ranks may be waiting for the one that has failed, and would do so for ever."""
        try:
            yield
        except BaseException:
            self._placement.release()
            raise


class ElasticRayExecutor:
    """Horovod's elastic executor, which is refused."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.create_settings()

    @staticmethod
    def create_settings(*args: Any, **kwargs: Any) -> NoReturn:
        raise seating.elastic_refusal("ElasticRayExecutor")


def _amount(name: str, value: Any, *, may_be_zero: bool = False) -> float:
    if not _checks.is_real(value) or not (value > 0 or (may_be_zero and value == 0)):
        raise ValueError(f"{name} must be a number above 0, but is {value!r}")
    return float(value)


def _function(fn: Any) -> Any:
    if not callable(fn):
        raise TypeError(f"fn must be a function, not {type(fn).__name__}")
    return fn


def _arguments(
    args: Iterable[Any] | None, kwargs: Mapping[str, Any] | None
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    return () if args is None else tuple(args), dict(kwargs or {})


def _refuse_callbacks(callbacks: object) -> None:
    if callbacks:
        raise ValueError(
            "callbacks serve only Horovod's elastic executor, and would never be called. To report "
            "from the ranks, pass the function a ray.util.queue.Queue."
        )
