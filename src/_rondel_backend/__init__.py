"""Tells `torch.distributed` of the back end "rondel". Every `import torch` runs this module.

So it stands outside the package `rondel`, which it imports only when a group is made.
"""

from typing import Any


def register() -> None:
    import torch.distributed as dist

    if dist.is_available():
        dist.Backend.register_backend("rondel", _create, extended_api=True, devices=["cpu", "cuda"])


def _create(options: Any, _backend_options: object) -> Any:
    from rondel.torch._c10d import creation

    return creation.create(options)
