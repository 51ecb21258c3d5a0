"""Every case here has torch's default group, with Rondel as its back end."""

import pytest
import torch.distributed as dist

import rondel.torch as hvd


@pytest.fixture(autouse=True)
def default_group(device):
    if dist.is_initialized():
        dist.destroy_process_group()
    hvd.init_process_group()
    yield dist.group.WORLD
    if dist.is_initialized():
        dist.destroy_process_group()
