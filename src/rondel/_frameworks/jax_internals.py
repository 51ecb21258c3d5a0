"""All use of JAX's private names: an ordered effect, and a callback that takes part in its order.

JAX's ordered callbacks copy their arrays, and XLA may reorder its buffer callbacks. The lowering
here gives a buffer callback the effect's token, so it has neither fault.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from jax._src import core, dispatch, effects, ffi
from jax._src.interpreters import mlir

_TARGETS = {"cpu": "xla_buffer_python_cpu_callback", "cuda": "xla_buffer_python_gpu_callback"}

Callback = Callable[[int | None, Sequence[Any], Sequence[Any]], None]
"""A callback gets XLA's stream or None, the buffers of the inputs, and those of the results."""


class _Communication(effects.Effect):
    def __str__(self) -> str:
        return "Rondel"


EFFECT = _Communication()
for _kinds in (
    effects.ordered_effects,
    effects.lowerable_effects,
    effects.control_flow_allowed_effects,
    effects.custom_derivatives_allowed_effects,
    effects.remat_allowed_effects,
    # A rank whose own loss does not use a result must still make the adjoint call.
    effects.partial_eval_kept_effects,
):
    _kinds.add_type(_Communication)


def register_callback(
    primitive: Any, plan: Callable[..., tuple[Callback, Mapping[int, int]]]
) -> None:
    """`plan(count, **parameters)` returns the callback, and the result that reuses each input."""

    def lower(context: Any, *operands: Any, **parameters: Any) -> list[Any]:
        platform, *others = context.module_context.platforms
        if others or platform not in _TARGETS:
            raise NotImplementedError(f"Rondel runs on the CPU or on CUDA, not on {platform}")
        count = len(operands)
        callback, aliases = plan(count, **parameters)

        def on_buffers(execution: Any, *buffers: Any) -> tuple:
            stream = execution.stream if platform == "cuda" else None
            callback(stream, buffers[1 : count + 1], buffers[count + 2 :])  # Two are tokens.
            return ()

        context.module_context.add_host_callback(on_buffers)
        rule = ffi.ffi_lowering(
            _TARGETS[platform],
            has_side_effect=True,
            operand_output_aliases={source + 1: result + 1 for source, result in aliases.items()},
        )
        token, *results = rule(
            context.replace(
                avals_in=[core.abstract_token, *context.avals_in],
                avals_out=[core.abstract_token, *context.avals_out],
            ),
            context.tokens_in.get(EFFECT),
            *operands,
            index=np.uint64(len(context.module_context.host_callbacks) - 1),
        )
        context.set_tokens_out(context.tokens_in.update_tokens(mlir.TokenSet({EFFECT: token})))
        return results

    mlir.register_lowering(primitive, lower, cacheable=False)


def finish_steps() -> None:
    """Wait for this thread's compiled collectives. An error of theirs is raised only once."""
    if (token := dispatch.runtime_tokens.current_tokens.pop(EFFECT, None)) is not None:
        token.block_until_ready()


def is_tracer(value: object) -> bool:
    return isinstance(value, core.Tracer)


def is_tracing() -> bool:
    return not core.trace_state_clean()
