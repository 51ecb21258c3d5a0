"""Tells Lightning where this rank stands in the job, whichever launcher has started it."""

import os
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from lightning.fabric.plugins.environments import LightningEnvironment

from rondel._bootstrap import launchers
from rondel._errors import RondelError
from rondel._interface.lifecycle import init
from rondel._runtime import world
from rondel._trainers.replicas import Replicas
from rondel.torch._c10d.default_group import init_process_group
from rondel.torch._optimizer import trainers


class LaunchedEnvironment(LightningEnvironment):
    """A job whose ranks are running already. Their places are Rondel's, and not Lightning's."""

    creates_processes_externally = True

    def __init__(self) -> None:
        super().__init__()
        init()
        job = world.current()
        self._global_rank, self._world_size = job.rank, job.size
        self._local_rank, self._node_rank = job.local_rank, job.hosts[job.rank]
        self.local_size, self.hosts = job.local_size, max(job.hosts) + 1

    def local_rank(self) -> int:
        return self._local_rank

    def node_rank(self) -> int:
        return self._node_rank

    def set_world_size(self, size: int) -> None:
        """Lightning multiplies `devices` by `num_nodes`, which a launched job need not give."""

    def set_global_rank(self, rank: int) -> None:
        super().set_global_rank(self._global_rank)

    def teardown(self) -> None:
        """The launcher's variables stay, since the job goes on."""


class Ranks(trainers.Aware):
    """The first base of both strategies. The second is Lightning's `DDPStrategy`, or Fabric's."""

    accelerator: Any
    cluster_environment: Any
    parallel_devices: Any
    _num_nodes: int

    def __init__(self, **options: Any) -> None:
        self._replicas = Replicas(options)
        environment = LaunchedEnvironment() if _is_launched(os.environ) else LightningEnvironment()
        base: Any = super()
        base.__init__(cluster_environment=environment, process_group_backend="rondel")

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        job = self.cluster_environment
        return {"num_replicas": job.world_size(), "rank": job.global_rank()}

    def _configure_launcher(self) -> None:
        """Lightning calls this once it has set the devices. Only it can start further ranks."""
        job, devices = self.cluster_environment, self.parallel_devices
        if not isinstance(job, LaunchedEnvironment):
            if job.world_size() > 1:
                _require_group_of(job.world_size())
                base: Any = super()
                base._configure_launcher()
            return
        # On GPUs, devices="auto" gives all of them, however many ranks there are.
        if devices[0].type == "cpu" and len(devices) not in (1, job.local_size):
            raise ValueError(_disagreement("devices", len(devices), job.local_size, "on this host"))
        if self._num_nodes not in (1, job.hosts):
            raise ValueError(_disagreement("num_nodes", self._num_nodes, job.hosts, "in this job"))
        # As on the CPU, and as with Horovod, devices=1 means one for each rank.
        if devices == [torch.device("cuda", 0)]:
            devices = [torch.device("cuda", i) for i in range(self.accelerator.auto_device_count())]
        self.parallel_devices = [devices[rank % len(devices)] for rank in range(job.local_size)]
        self._num_nodes = job.hosts

    def setup_environment(self) -> None:
        job = self.cluster_environment
        if isinstance(job, LaunchedEnvironment) or job.world_size() == 1:
            init_process_group()
        elif not dist.is_initialized():
            os.environ.update(MASTER_ADDR=job.main_address, MASTER_PORT=str(job.main_port))
            dist.init_process_group("rondel", rank=job.global_rank(), world_size=job.world_size())
        else:
            _require_group_of(job.world_size())
        base: Any = super()
        base.setup_environment()


def _is_launched(environment: Mapping[str, str]) -> bool:
    """Lightning's own launcher sets WORLD_SIZE too, but never RANK."""
    return bool(
        launchers.launched_size(environment)
        or launchers.has_mpi_peers(environment)
        or {"RANK", "WORLD_SIZE"} <= environment.keys()
        or launchers.torchs_group()
        or (world.is_initialized() and world.size() > 1)
    )


def _require_group_of(size: int) -> None:
    if dist.is_initialized() and dist.get_world_size() != size:
        raise RondelError(
            f"Lightning is to run {size} ranks, but an earlier trainer or init_process_group() "
            f"has made a group of {dist.get_world_size()}, so they would not train together. "
            f"Start the script with `rondel run -np {size}`."
        )


def _disagreement(name: str, given: int, found: int, where: str) -> str:
    return (
        f"{name}={given}, but the launcher has started {found} {where}. Leave {name} out: "
        "RondelStrategy takes the launcher's ranks."
    )
