"""This module defines `rondel.run`, and imports none of the launcher until that is called."""

import os
import sys
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from rondel import _checks

_Result = TypeVar("_Result")


def run(
    func: Callable[..., _Result],
    args: Iterable[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    num_proc: int = 1,
    min_num_proc: int | None = None,
    max_num_proc: int | None = None,
    slots: int | None = None,
    reset_limit: int | None = None,
    cooldown_range: Sequence[int] | None = None,
    hosts: str | None = None,
    hostfile: str | os.PathLike[str] | None = None,
    host_discovery_script: str | None = None,
    start_timeout: float | None = None,
    ssh_port: int | None = None,
    ssh_identity_file: str | os.PathLike[str] | None = None,
    disable_cache: bool | None = None,  # noqa: FBT001
    output_filename: str | os.PathLike[str] | None = None,
    verbose: int | None = None,
    use_gloo: bool | None = None,  # noqa: FBT001
    use_mpi: bool | None = None,  # noqa: FBT001
    mpi_args: str | None = None,
    network_interface: str | None = None,
    network_interfaces: Iterable[str] | str | None = None,
    executable: str | os.PathLike[str] | None = None,
    np: int | None = None,
    min_np: int | None = None,
    max_np: int | None = None,
    *,
    as_horovod: bool = False,
    state_dir: str | os.PathLike[str] | None = None,
    resume: str | os.PathLike[str] | None = None,
) -> list[_Result]:
    """Call `func(*args, **kwargs)` on `num_proc` new ranks, and return the results by rank.

    The function calls `init()` itself. It travels by cloudpickle, so it may be a lambda, a closure
    or a notebook's. If it raises on a rank, the job is stopped and that exception is raised here,
    with the rank's traceback as its cause.

    The other arguments are `horovod.run`'s, and mean what the flags of `rondel run` do.
    `executable` is the Python that runs the function. An elastic job gives the results of its last
    launch. If it does not finish, it prints the `resume` or `state_dir` to call it again with.
    """
    from rondel._elastic.supervisor.options import ElasticOptions
    from rondel._run import driver
    from rondel.launch import arguments, output
    from rondel.launch.config import LaunchConfig
    from rondel.launch.hosts import from_list_or_file

    options = ElasticOptions(
        min_np=min_num_proc if min_np is None else min_np,
        max_np=max_num_proc if max_np is None else max_np,
        host_discovery_script=host_discovery_script and os.fspath(host_discovery_script),
        slots_per_host=slots,
        reset_limit=reset_limit,
        blacklist_cooldown_range=cooldown_range,
        state_dir=None if state_dir is None else os.fspath(state_dir),
        resume=None if resume is None else os.fspath(resume),
    ).with_environment(os.environ)
    if not callable(func):
        raise TypeError(f"func must be a function, not {type(func).__name__}")
    if not isinstance(hosts, str | None):
        raise TypeError(f"hosts must be a string such as 'a:2,b:2', not {type(hosts).__name__}")
    switches = {"use_gloo": use_gloo, "use_mpi": use_mpi, "disable_cache": disable_cache}
    # Horovod's `verbose` has the levels 0 to 2.
    for name, value in (switches | {"verbose": verbose == 2 or verbose}).items():
        if value is not None:
            _checks.flag(name, value)
    if use_gloo and use_mpi:
        raise ValueError("give use_gloo or use_mpi, not both")
    if np is not None:
        warnings.warn("np is an old name: use num_proc", DeprecationWarning, stacklevel=2)
    output.warn_of_no_effect(["disable_cache"] * bool(disable_cache) + options.unused())
    networks = network_interface or network_interfaces or ()
    config = LaunchConfig(
        command=driver.worker_command(os.fspath(executable or sys.executable)),
        num_proc=num_proc if np is None else np,
        hosts=from_list_or_file(hosts, hostfile),
        controller="gloo" if use_gloo else "mpi" if use_mpi else "",
        ssh_port=ssh_port,
        ssh_identity_file=arguments.absolute_path(ssh_identity_file),
        interfaces=arguments.split_names([networks] if isinstance(networks, str) else networks),
        mpi_args=arguments.split_words(mpi_args, "mpi_args"),
        start_timeout=start_timeout,
        output_folder=arguments.absolute_path(output_filename),
        verbose=bool(verbose),
        as_horovod=_checks.flag("as_horovod", as_horovod),
    )
    return driver.call(config, (func, tuple(args), dict(kwargs or {})), options)
