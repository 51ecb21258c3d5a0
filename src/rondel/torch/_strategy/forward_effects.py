"""Two kinds of torch's layers change the model in their forward pass, from this rank's data alone.

A normalization layer moves its running statistics, and an embedding with `max_norm` shrinks the
rows that it looks up. Before each update, every rank takes over what all ranks have done.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rondel._collectives.labels import Label
from rondel._collectives.specs import Max, Sum
from rondel.torch import _engine, _internals
from rondel.torch._comm import streams
from rondel.torch._state.local import is_local
from rondel.torch._strategy.config import Config
from rondel.torch.sync_batch_norm import SyncBatchNorm

_STATISTICS = "running_mean", "running_var", "num_batches_tracked"
_LOOKUPS = "Embedding", "Compiled", "Checkpoint"
"""Words in the names of autograd's nodes that look rows up, or that may do so inside."""
_OTHER_USE = (
    "{table} has max_norm, and {user} its weight, but would miss the rows that other ranks shrink "
    "in the same pass. Leave max_norm out, and call weight.data.renorm_(2, 0, max_norm) after each "
    "step."
)
_LARGEST = torch.iinfo(torch.int64).max


def norms(layers: Sequence[nn.Module]) -> list[nn.Module]:
    """Return the layers that keep running statistics, and that all ranks share."""
    found: dict[int, nn.Module] = {}
    for layer in layers:
        mean = getattr(layer, "running_mean", None) if _internals.is_norm(layer) else None
        if mean is not None and not any(map(is_local, [mean, *layer.parameters(recurse=False)])):
            found.setdefault(id(mean), layer)
    return list(found.values())


def statistics_of(layers: Sequence[nn.Module]) -> list[Tensor]:
    buffers = (getattr(layer, name, None) for layer in layers for name in _STATISTICS)
    return [buffer for buffer in buffers if buffer is not None and not buffer.is_meta]


def average_statistics(layers: Sequence[nn.Module], config: Config) -> None:
    """Average the running statistics, in float64 so that those which are equal stay as they are."""
    plain = [layer for layer in layers if not isinstance(layer, SyncBatchNorm | nn.SyncBatchNorm)]
    by_device: dict[torch.device, dict[torch.dtype, list[Tensor]]] = {}
    # A write through `data` is hidden from a graph that has saved the statistics.
    with torch.inference_mode():
        for buffer in map(_internals.data_of, statistics_of(plain)):
            by_device.setdefault(buffer.device, {}).setdefault(buffer.dtype, []).append(buffer)
        for device, by_dtype in by_device.items():
            flat = [_internals.flattened(buffers).double() for buffers in by_dtype.values()]
            sums = torch.cat([*flat, flat[0].new_ones(1)])
            text = f"running statistics of {config.title} on the {device.type}"
            config.allreduce_(sums, Label(text, role="step", optimizer=config.number), Sum)
            means = (sums[:-1] / sums[-1]).split(list(map(len, flat)))
            for (dtype, buffers), mean in zip(by_dtype.items(), means, strict=True):
                mean = mean if dtype.is_floating_point else mean.ceil()
                _internals.copy_from_flat(buffers, mean.to(dtype))


def bounded_tables(layers: Sequence[nn.Module]) -> list[nn.Module]:
    """Return the embeddings that have `max_norm`. Raise for one whose weight has another use."""
    tables: list[Any] = [m for m in layers if isinstance(m, nn.Embedding | nn.EmbeddingBag)]
    tables = [m for m in tables if m.max_norm is not None and not is_local(m.weight)]
    if tables:
        users = Counter(id(p) for layer in layers for p in layer.parameters(recurse=False))
        users.subtract(id(table.weight) for table in tables)
        for table in (table for table in tables if users[id(table.weight)] > 0):
            raise ValueError(_OTHER_USE.format(table=table, user="another layer shares"))
    return list({id(table.weight): table for table in tables}.values())


def require_only_lookups(tables: Sequence[Tensor], outputs: Sequence[Any], config: Config) -> None:
    """Raise if the graph behind `outputs` uses one of these weights as a whole."""
    keys = set(map(id, tables))
    for node, leaf in _engine.edges_to_leaves(outputs):
        if id(leaf) in keys and not any(word in node.name() for word in _LOOKUPS):
            table = f"the embedding of {config.names.get(id(leaf), 'a parameter')}"
            raise ValueError(_OTHER_USE.format(table=table, user=f"{node.name()} uses"))


def share_renormed_rows(weight: Tensor, config: Config) -> None:
    """Give every rank the smallest form of each row. Only the rows that differ travel."""
    if weight.is_cuda:
        streams.refuse_capture("an Embedding with max_norm", "the host picks the rows to exchange.")
    text = f"rows of an embedding with max_norm, in {config.title}"
    label = Label(text, role="step", optimizer=config.number)
    # The bits of floats without a sign are ordered as the floats are. Their complement turns a
    # minimum into a maximum, which the zeros of a rank that has joined cannot change.
    with torch.inference_mode():
        table = _internals.data_of(weight)
        sizes = torch.linalg.vector_norm(table, 1, dim=1, dtype=torch.float64).abs()
        bits = sizes.view(torch.int64)
        most, least = config.allreduce_(torch.stack([bits, _LARGEST - bits]), label, Max)
        if len(rows := (most != _LARGEST - least).nonzero().flatten()):
            values = table[rows].double()
            least = config.allreduce_(_LARGEST - values.abs().view(torch.int64), label, Max)
            table[rows] = (_LARGEST - least).view(torch.float64).copysign(values).to(table.dtype)
