"""`rondel run` starts a job in the foreground: this process's signals and input are the job's."""

import argparse
import os
import signal
import socket
import subprocess
import sys
from typing import Any

from rondel._elastic.supervisor.options import ElasticOptions
from rondel._elastic.supervisor.supervisor import Supervisor
from rondel._errors import RondelError
from rondel._horovod_options import FLAGS_WITHOUT_EFFECT, OPTIONS
from rondel.cli import run_flags
from rondel.doctor import findings, host_info
from rondel.launch import arguments, environment, hosts, output, plan, rank_wrapper, stdin
from rondel.launch.config import LaunchConfig
from rondel.launch.job import Job, Outcome

_GRACE = 30
"""Ranks get so many seconds to save a checkpoint, as Slurm and Kubernetes allow by default."""


def register(commands: Any) -> argparse.ArgumentParser:
    parser = commands.add_parser(
        "run",
        help="start a job, with horovodrun's flags",
        usage="rondel run -np N [FLAG ...] COMMAND [ARGUMENT ...]",
        description="Start COMMAND on N ranks, through MPI's mpirun or Rondel's own launcher.",
    )
    run_flags.add_all(parser)
    parser.set_defaults(run=_run)
    return parser


def _run(flags: argparse.Namespace) -> int:
    if flags.check_build:
        print(findings.check_build(host_info.collect()))
        return 0
    signals: list[int] = []
    try:
        given = ElasticOptions._make(getattr(flags, name) for name in ElasticOptions._fields)
        options = given.with_environment(os.environ)
        config = _config(flags, options)
        if flags.servers is not None:
            if options.is_elastic:
                raise ValueError("an elastic job cannot have --servers")
            config = _with_servers(config, flags.servers)
        supervisor = Supervisor(config, options) if options.is_elastic else None
        if flags.dry_run:
            print(supervisor.dry_run() if supervisor else plan.make(config, dry_run=True))
            return 0
        if supervisor:
            _forward_signals(supervisor, signals)
            # The shell that resumes the job may lack the variable that named the folder.
            named = (
                ["--state-dir", options.state_dir]
                if options.state_dir and not flags.state_dir
                else []
            )
            with supervisor.run([*named, *sys.argv[2:]]) as outcome:
                pass  # The failure is printed after the block, so that it is the last line.
        else:
            outcome = _run_once(plan.make(config, has_stdin=True), signals)
    except BrokenPipeError:  # A reader such as `head` has had enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except (ValueError, RondelError, OSError) as error:
        print(f"rondel run: error: {error}", file=sys.stderr)
        return 2 if isinstance(error, ValueError) else 1
    except KeyboardInterrupt:  # The job has not begun.
        return 128 + signal.SIGINT
    if outcome.failure and not signals:
        output.say(outcome.failure)
    return 128 + signals[0] if signals else outcome.status


def _config(flags: argparse.Namespace, options: ElasticOptions) -> LaunchConfig:
    given = vars(flags)
    if not flags.command or not flags.command[0]:
        raise ValueError("say what to run, as in: rondel run -np 4 python train.py")
    if hint := run_flags.hint_for_hosts(flags.hosts, flags.command, flags.num_proc):
        raise ValueError(hint)
    unused = [name for name in FLAGS_WITHOUT_EFFECT if given[name[2:].replace("-", "_")]]
    variables = {o.variable: given[o.variable] for o in OPTIONS if given[o.variable] is not None}
    if flags.tuning is not None:
        variables["RONDEL_TUNING"] = os.path.abspath(os.path.expanduser(flags.tuning))
    config = run_flags.host_config(flags)
    if flags.config_file is not None:
        from rondel.launch import config_file  # Only this flag needs the YAML parser.

        file = config_file.read(flags.config_file)
        variables = file.variables | variables
        unused += [f"{key!r} in {flags.config_file}" for key in file.unused]
        config = config._replace(controller=config.controller or file.controller)
    output.warn_of_no_effect(unused + options.unused())
    return config._replace(
        command=flags.command,
        num_proc=flags.num_proc,
        variables=variables,
        as_horovod=flags.as_horovod,
        mpi_args=[*arguments.split_words(flags.binding_args, "--binding-args"), *config.mpi_args],
        output_folder=flags.output_filename,
        timestamps=flags.prefix_output_with_timestamp,
    )


def _with_servers(config: LaunchConfig, text: str) -> LaunchConfig:
    """Start a process on each server's host too, after all ranks."""
    inherited = environment.outside_any_job(os.environ)
    workers = plan.place_ranks(config, inherited, socket.gethostname())
    servers = hosts.from_list_or_file(text, None)
    for name in {host.name for host in workers} & {host.name for host in servers}:
        raise ValueError(f"{name} has ranks, so it is no spare host: leave it out of --servers")
    if not servers or hosts.total_slots(workers) < 2:
        raise ValueError("--servers needs at least one host, and a job of at least 2 ranks")
    return config._replace(
        hosts=[*workers, *servers],
        num_proc=hosts.total_slots([*workers, *servers]),
        variables={**config.variables, "RONDEL_SERVERS": str(hosts.total_slots(servers))},
    )


def _run_once(planned: plan.LaunchPlan, signals: list[int]) -> Outcome:
    has_messages, is_framed = bool(planned.setup.token), planned.setup.input == rank_wrapper.FRAMED
    # In a session of its own, mpirun would take what is typed for another program.
    source = subprocess.DEVNULL if stdin.in_background() else None
    job = Job(planned, subprocess.PIPE if is_framed else source)
    _forward_signals(job, signals)
    if is_framed:
        is_local = planned.is_rank_0_local
        outcome = job.run(stdin.forward(job.send, is_local=is_local, is_asked=has_messages))
    else:
        outcome = job.run()
    if outcome.status and not outcome.failure and has_messages:
        failure = f"{planned.launcher_name} exited with status {outcome.status}"
        return Outcome(outcome.status, f"{failure}, and no rank could say why")
    return outcome


def _forward_signals(job: Job | Supervisor, signals: list[int]) -> None:
    """Pass signals on to the ranks, and add those that end the job to `signals`."""

    def end(number: int, _frame: object) -> None:
        if number == signal.SIGTERM and isinstance(job, Supervisor):
            job.on_sigterm()
        elif signals:
            job.stop_in(0)
        else:
            job.signal_ranks(signal.SIGINT if number == signal.SIGINT else signal.SIGTERM)
            job.stop_in(_GRACE)
        signals.append(number)

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # Respect nohup.
            signal.signal(number, end)
    for number in (signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, lambda number, _frame: job.signal_ranks(number))
