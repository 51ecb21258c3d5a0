import pytest
import torch.distributed as dist
from harness import peers

import rondel.torch as hvd


@pytest.fixture
def folder(tmp_path):
    """A path that all ranks share, at which there is nothing yet."""
    return peers.gather(tmp_path)[0] / "a folder"


@pytest.fixture
def torch_group():
    """torch's default group, with Rondel as its back end, until the case ends."""
    if not dist.is_initialized():
        hvd.init_process_group()
    yield
    dist.destroy_process_group()
