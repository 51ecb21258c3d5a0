"""A strategy for Lightning's `Trainer` and for Fabric, with Rondel's optimizer in place of DDP.

trainer = lightning.Trainer(strategy=rondel.lightning.RondelStrategy(shard=True))
"""

from rondel import _extras

_extras.require("lightning", "lightning")

from rondel.lightning._fabric import FabricStrategy  # noqa: E402
from rondel.lightning._trainer import RondelStrategy  # noqa: E402

__all__ = ["FabricStrategy", "RondelStrategy"]
