"""Runs a shell script as a user of `rondel run` would: with no mpirun in front."""

import os
import shlex
import textwrap

import pytest

from harness import launcher

MPIS = ("openmpi", "mpich")
OWN = "own"
"""In place of an MPI library, this hides mpi4py, so that Rondel uses its own launcher."""
WAYS = (*MPIS, OWN)

# Like the real one, it starts from a bare environment. Each host also hides the folder $PRIVATE,
# and sees $DISK.HOST as $DISK. One with a file HOST.down refuses.
_SSH = """#!/bin/bash
echo "$*" >>{folder}/ssh.log
while [[ $1 == -* ]]; do shift; done
[[ $1 != silent ]] || exec sleep 20
[[ -e /run/netns/$1 ]] || {{ echo "ssh: Could not resolve hostname $1" >&2; exit 255; }}
[[ ! -e {folder}/$1.down ]] || {{ echo "ssh: connect to host $1: No route to host" >&2; exit 255; }}
[[ -z $DISK ]] || mkdir -p "$DISK.$1"
exec env -i PATH=/usr/bin:/bin HOME="$HOME" {testnet} on "$1" \\
  "${{PRIVATE:+mount -t tmpfs none $PRIVATE; }}${{DISK:+mount --bind $DISK.$1 $DISK; }}" \\
  "cd; ${{*:2}}"
"""

# What launchers need of srun: it starts their daemon on each node that they name.
SRUN = f"""#!/bin/bash
[[ $1 != --version && $1 != -V ]] || exec echo slurm 23.02.7
echo "CPUs for a task: ${{SLURM_CPUS_PER_TASK:-all}}" >>srun.log
nodes=h1,h2
while [[ $1 == -* ]]; do
  case $1 in
    --nodelist=*) nodes=${{1#*=}} ;;
    --input=all) inputs=$(mktemp -d -p .) ;;
    --nodelist) nodes=$2; shift ;;
    -N | -n | --input) shift ;;
  esac
  shift
done
id=0
for node in ${{nodes//,/ }}; do
  [[ -z $inputs ]] || mkfifo "${{input:=$inputs/$node}}"
  SLURM_NODEID=$id SLURM_PROCID=$id SLURMD_NODENAME=$node \\
    {launcher.TESTNET} on "$node" "$(printf '%q ' "$@")" <"${{input:-/dev/null}}" &
  id=$((id + 1)) input=
done
[[ -z $inputs ]] || tee "$inputs"/* >/dev/null
wait
"""


def allocation(tasks):
    """The variables of a Slurm job on h1 and h2."""
    values = {"JOB_ID": 7, "JOBID": 7, "NODELIST": "h[1-2]", "JOB_NODELIST": "h[1-2]"}
    values |= {"CPUS_PER_TASK": 1, "NNODES": 2, "TASKS_PER_NODE": tasks, "JOB_CPUS_PER_NODE": tasks}
    return {f"SLURM_{name}": value for name, value in values.items()}


def environment(mpi="openmpi"):
    """Both libraries are found as a user's would be. Nothing limits the threads."""
    if mpi == OWN:
        return _bare(None) | {"TESTS_HIDE_MPI4PY": "1"}
    {"openmpi": launcher._openmpi, "mpich": launcher._mpich}[mpi](1, None)  # skips if it is missing
    return _bare(mpi)


def _bare(mpi):
    dropped = "OMP_", "SLURM", "HOROVOD_", "PYTHONUNBUFFERED", "PYTHONDONTWRITEBYTECODE"
    return {k: v for k, v in launcher._environment(mpi).items() if not k.startswith(dropped)}


def run(script, folder, mpi="openmpi", hosts=0, env=None, files=None, timeout=60):
    """Returns the `Job`. With `hosts`, it runs on the first of h1, h2, ..., which `ssh` reaches."""
    __tracebackhide__ = True
    variables = environment(mpi) | {name: str(value) for name, value in (env or {}).items()}
    variables["PATH"] = f"{folder}/bin{os.pathsep}{variables['PATH']}"
    files = dict(files or {})
    if hosts:
        # The launcher cannot know that these hosts share their cores, and would let MPI spin.
        variables["OMPI_MCA_mpi_yield_when_idle"] = "1"
        files["bin/ssh"] = _SSH.format(folder=folder, testnet=shlex.quote(str(launcher.TESTNET)))
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(textwrap.dedent(text))
        (folder / name).chmod(0o755 if text.startswith("#!") else 0o644)
    start = "unset PRTE_MCA_plm_ssh_agent OMPI_MCA_plm_rsh_agent\n"
    network = launcher._network([f"h{hosts}"] if hosts else None)
    arguments = [*map(str, network), "bash", "-e", "-c", start + textwrap.dedent(script)]
    return launcher._run(arguments, variables, timeout, folder)


def said(job, stream="stdout"):
    """Each rank's lines."""
    found = {}
    for line in job.output.splitlines():
        tag, found_tag, text = line.partition(f"]<{stream}>:")
        if found_tag:
            found.setdefault(int(tag.rpartition("[")[2]), []).append(text)
    return found


each_mpi = pytest.mark.parametrize("mpi", MPIS)
each_way = pytest.mark.parametrize("mpi", WAYS)
THOROUGH_OWN = pytest.param(OWN, marks=pytest.mark.thorough)
each_way_if_thorough = pytest.mark.parametrize("mpi", [*MPIS, THOROUGH_OWN])
