"""Write docs/reference.md from the signatures and docstrings of Rondel's public names.

`make docs` runs this script. A new public name needs a docstring and a pattern in `TOPICS`.
"""

import fnmatch
import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import rondel
import rondel.torch as hvd
from rondel.torch._optimizer.wrapper import WrappedOptimizer

PAGE = Path(__file__).resolve().parents[1] / "docs/reference.md"
OPENING = """\
# API reference

<!-- `make docs` writes this page from the docstrings. Edit those instead. -->

Names are in `rondel.torch` unless their heading says otherwise. The [tutorial](tutorial.md) shows
them at work, and the [glossary](glossary.md) explains the terms. [JAX](jax.md), [Keras](keras.md)
and [TensorFlow](tensorflow.md) have pages of their own.
"""
MISSING = "**This name has no docstring.**"

# A name goes under the first topic that has a matching pattern, in the order of the patterns.
TOPICS = {
    "Wrapping an optimizer": "distribute DistributedOptimizer mark_local",
    "Methods of a wrapped optimizer": "optimizer.*",
    "Data, losses and layers": "ShardSampler weighted_loss join SyncBatchNorm GradientMonitor",
    "State and checkpoints": "broadcast_parameters *_optimizer_state sync_buffers *_checkpoint "
    "BackgroundSave* export_weights load_weights",
    "Compression and averaging": "Compression Codec Averaging",
    "Elastic training": "elastic.run elastic.TorchState elastic.*",
    "The job": "init shutdown rank size local_* cross_* is_* select_gpu describe *_timeline "
    "init_process_group rondel.run",
    "Collectives": "allreduce* broadcast* allgather* reducescatter* *alltoall* reduce* gather* "
    "scatter* grouped_* sparse_* send* recv* barrier poll synchronize empty Average Sum Min Max "
    "Product Adasum Bitwise*",
    "Process sets": "ProcessSet *_process_set",
    "Errors": "RondelError *Error",
    "What is installed": "*_built *_enabled *_supported",
}
# Python keeps no docstring for a constant or an alias.
CONSTANTS = {
    "Average": "The `op` that takes the mean over the ranks.",
    "Sum": "The `op` that adds the ranks' values.",
    "Min": "The `op` that takes the smallest value.",
    "Max": "The `op` that takes the largest value.",
    "Product": "The `op` that multiplies the ranks' values.",
    "Adasum": "The `op` that [sums adaptively](usage.md#adasum).",
    "BitwiseAnd": "The `op` that keeps the bits which every rank has set.",
    "BitwiseOr": "The `op` that keeps the bits which any rank has set.",
    "BitwiseXor": "The `op` that keeps the bits which an odd number of ranks have set.",
    "global_process_set": "The process set of all ranks, which is the default `process_set`.",
    "HorovodInternalError": "Horovod's name for `RondelError`.",
}
# The reprs of these defaults are not what a user would type.
DEFAULTS = [(getattr(hvd, name), name) for name in CONSTANTS]
DEFAULTS.append((hvd.Compression.none, "Compression.none"))
# Users never call these classes, so their entries have no signature.
UNCALLED = r"\w+Error|Averaging|Codec|Compression(\.(none|fp16|bf16))?"


def members(owner: type) -> dict[str, Any]:
    """Return the public methods, properties and classes that `owner` itself defines."""
    # A base class of the same name has the part that needs no framework.
    own = (name for kind in owner.__mro__ if kind.__name__ == owner.__name__ for name in vars(kind))
    found = {name: getattr(owner, name) for name in own if not name.startswith("_")}
    return {
        name: value
        for name, value in found.items()
        if callable(value) or isinstance(value, property)
        # An override with no docstring of its own keeps the meaning that the base class gives it.
        if value.__doc__ or not hasattr(owner.__base__, name)
    }


def public_names() -> dict[str, Any]:
    """Return every name that gets an entry, spelled as its heading."""
    names = {name: getattr(hvd, name) for name in hvd.__all__ if name != "elastic"}
    names |= {f"rondel.{n}": getattr(rondel, n) for n in rondel.__all__ if n not in names}
    names |= {f"elastic.{name}": getattr(hvd.elastic, name) for name in hvd.elastic.__all__}
    return names | {f"optimizer.{name}": v for name, v in members(WrappedOptimizer).items()}


def signature(name: str, value: Any) -> str:
    """Return the call without annotations, whose text depends on the version of Python."""
    parameters = []
    for parameter in inspect.signature(value).parameters.values():
        default = parameter.default
        spelled = next((text for known, text in DEFAULTS if known is default), None)
        if spelled or inspect.isfunction(default):
            parameter = parameter.replace(default=Verbatim(spelled or default.__name__))
        if parameter.name != "self" and not parameter.name.startswith("_"):
            parameters.append(parameter.replace(annotation=parameter.empty))
    return f"{name}{inspect.Signature(parameters)}"


class Verbatim(str):
    """A default value that a signature shows without quotes."""

    __repr__ = str.__str__


def prose(value: Any) -> str:
    """Return the docstring as Markdown, with lists for Google-style sections and for columns."""

    def as_list(section: re.Match[str]) -> str:
        body = re.sub(r"(?m)^(\*{0,2}\w[\w, ]*):(?=\s)", r"- `\1`:", textwrap.dedent(section[2]))
        return f"{section[1]}:\n\n{body}"

    text = re.sub(r"(?m)^(\w+) {2,}(?=\S)", r"- `\1`: ", inspect.cleandoc(value.__doc__ or ""))
    sections = r"(?m)^(Args|Attributes|Returns|Yields|Raises):\n((?: {4}.*\n?)+)"
    return re.sub(sections, as_list, text) or MISSING


def entry(name: str, value: Any, level: int = 3) -> Iterator[str]:
    """Yield the paragraphs about one name, and about the members of a class."""
    yield f"{'#' * level} `{name}`"
    if name in CONSTANTS:
        yield CONSTANTS[name]
        return
    if callable(value) and not re.fullmatch(UNCALLED, name):
        lines = textwrap.wrap(signature(name, value), 100, subsequent_indent="    ")
        yield "\n".join(["```text", *lines, "```"])
    yield prose(value)
    if inspect.isclass(value) and level == 3:
        for member, inner in members(value).items():
            yield from entry(f"{name}.{member}", inner, level + 1)


def page() -> str:
    """Return the text of the reference."""
    anchors = (f"- [{topic}](#{re.sub(r'[, ]+', '-', topic.lower())})" for topic in TOPICS)
    parts, names = [OPENING, "\n".join([*anchors, "- [Arrays](#arrays)"])], public_names()
    for topic, patterns in TOPICS.items():
        parts.append(f"## {topic}")
        for pattern in patterns.split():
            for name in fnmatch.filter(list(names), pattern):
                parts += entry(name, names.pop(name))
    if names:
        raise SystemExit(f"add a pattern to TOPICS in {__file__} for {', '.join(names)}")
    mirrored = ", ".join(f"`{name}`" for name in rondel.__all__ if name in hvd.__all__)
    arrays = (
        "`rondel` has these names too, for NumPy, CuPy and other DLPack arrays. Its collectives "
        f"have no gradients and no `compression`: {mirrored}."
    )
    parts += "## Arrays", textwrap.fill(arrays, 100)
    return "\n\n".join(part.strip("\n") for part in parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
