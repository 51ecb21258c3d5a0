"""`rondel run`: horovodrun's flags."""

import argparse
import dataclasses
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import rondel
from rondel._elastic.supervisor.options import Rules
from rondel.cli import elastic, hosts, spellings
from rondel.cli.parser import at_least
from rondel.launch import arguments
from rondel.launch.request import Request
from rondel.launch.tuning import OPTIONS

_UNUSED = ("--gloo", "--jsrun", "--disable-cache")


def register(commands: Any) -> argparse.ArgumentParser:
    parser = commands.add_parser(
        "run",
        help="start a job, with horovodrun's flags",
        usage="rondel run -np N [FLAG ...] COMMAND [ARGUMENT ...]",
        description="Start COMMAND on N ranks, through the mpirun of Open MPI or MPICH.",
    )
    flag = parser.add_argument
    switch = partial(flag, action="store_true")
    flag("-np", "--num-proc", type=at_least(1), metavar="N", help="ranks; optional under Slurm")
    switch("--as-horovod", help="make `import horovod` give Rondel, with Horovod's timing")
    switch("--dry-run", help="print the command, and start nothing")
    flag("--config-file", metavar="FILE", help="horovodrun's YAML file; flags win over it")
    flag("--binding-args", metavar="WORDS", help="for mpirun, in place of Rondel's share of cores")
    flag("--output-filename", metavar="FOLDER", help="also write FOLDER/rank.N/stdout and stderr")
    switch("-prefix-timestamp", "--prefix-output-with-timestamp", help="on every line of output")
    switch("-cb", "--check-build", help="list what this installation can use")
    flag("-v", "--version", action="version", version=f"rondel {rondel.__version__}")
    hosts.add_flags(parser)
    elastic.add_flags(parser)
    _add_tuning(parser)

    group = parser.add_argument_group("accepted, with no effect")
    controller = group.add_mutually_exclusive_group()
    for name in ("--mpi", "--gloo", "--jsrun"):
        controller.add_argument(name, action="store_true")
    group.add_argument("--disable-cache", action="store_true")
    parser.set_defaults(run=partial(_run, parser))
    return parser


def _add_tuning(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("tuning", "Each sets a variable for the ranks.")
    for option in OPTIONS:
        if option.flag:
            kind, name = _argument_type(option.convert), option.variable
            group.add_argument(option.flag, dest=name, type=kind, metavar="VALUE", help=name)
            continue
        either = group.add_mutually_exclusive_group()
        for switch, value in option.switches.items():
            meaning = f"{option.variable}={value}"
            either.add_argument(
                switch, dest=option.variable, action="store_const", const=value, help=meaning
            )


def _argument_type(convert: Callable[[str], str]) -> Callable[[str], str]:
    def parse(text: str) -> str:
        try:
            return convert(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(error) from None

    return parse


def split(parser: argparse.ArgumentParser, words: Sequence[str]) -> tuple[list[str], list[str]]:
    """The launcher's own flags, and the command that follows them.

    argparse must never see the command: it would reject `train.py --log 3` as an ambiguous flag.
    """
    values = {
        name: 1 if action.nargs is None else int(action.nargs)
        for action in parser._actions
        for name in action.option_strings
    }
    own, rest = [], list(words)
    while rest and rest[0].startswith("-"):
        word = rest.pop(0)
        if word == "--":
            break
        is_known = word.partition("=")[0] in values
        if not is_known and (advice := spellings.of_flag(word, rest)):
            parser.exit(2, f"rondel run: error: {advice}\n")
        meant = [word] if word in values else [name for name in values if name.startswith(word)]
        count = max((values[name] for name in meant), default=0)
        taken, rest = rest[:count], rest[count:]
        if taken and word in ("--mpi-args", "--binding-args"):  # whose values look like flags
            own.append(f"{word}={taken[0]}")
        else:
            own += [word, *taken]
    return own, rest


def _run(parser: argparse.ArgumentParser, flags: argparse.Namespace) -> int:
    if flags.check_build:
        print(_build())
        return 0
    from rondel._elastic.supervisor.supervisor import Supervisor
    from rondel.cli import foreground
    from rondel.launch import plan

    try:
        request = _request(flags, rules := elastic.rules(flags))
        supervisor = Supervisor(request, rules) if rules.is_elastic else None
        if flags.dry_run:
            print(supervisor.first_plan() if supervisor else plan.make(request, supervised=False))
            return 0
        if supervisor is not None:
            return foreground.supervise(supervisor)
        return foreground.run(plan.make(request))
    except ValueError as error:
        parser.exit(2, f"rondel run: error: {error}\n")
    except (rondel.RondelError, OSError) as error:
        print(f"rondel run: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:  # before the job began
        return 130


def _request(flags: argparse.Namespace, rules: Rules) -> Request:
    given = vars(flags)
    if not flags.command or not flags.command[0]:
        raise ValueError("say what to run, as in: rondel run -np 4 python train.py")
    if flags.hosts and (advice := spellings.of_hosts(flags.hosts, flags.command, flags.num_proc)):
        raise ValueError(advice)
    unused = [name for name in _UNUSED if given[name[2:].replace("-", "_")]]
    variables = {o.variable: given[o.variable] for o in OPTIONS if given[o.variable] is not None}
    if flags.config_file is not None:
        from rondel.launch import config

        file = config.read(flags.config_file)
        variables = file.variables | variables
        unused += [f"{key!r} in {flags.config_file}" for key in file.unused]
    request = hosts.request(flags)
    arguments.say_unused(unused + rules.unused())
    return dataclasses.replace(
        request,
        command=flags.command,
        ranks=flags.num_proc,
        variables=variables,
        as_horovod=flags.as_horovod,
        mpi_args=[*arguments.words(flags.binding_args, "--binding-args"), *request.mpi_args],
        output_folder=flags.output_filename,
        timestamps=flags.prefix_output_with_timestamp,
    )


def _build() -> str:
    """In horovodrun's form, since scripts search it for lines such as `[X] NCCL`."""
    from rondel.doctor import survey

    found = survey.take()
    mpi, nccl = found.mpi.version, found.nccl.version
    sections = {
        "Frameworks": {"TensorFlow": "", "PyTorch": found.torch, "MXNet": ""},
        "Controllers": {"MPI": mpi, "Gloo": ""},
        "Tensor Operations": {"NCCL": nccl, "DDL": "", "CCL": "", "MPI": mpi, "Gloo": ""},
    }
    lines = [f"Rondel v{rondel.__version__}:"]
    for title, parts in sections.items():
        lines += ["", f"Available {title}:"]
        lines += [f"    [{'X' if version else ' '}] {name}" for name, version in parts.items()]
    return "\n".join(lines)
