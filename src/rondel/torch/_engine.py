"""Follows the runs of autograd's engine: where a backward pass begins, and where it ends.

torch has no hook for the beginning, so `intercept` wraps the function through which `backward()`
and `torch.autograd.grad` both enter the engine.
"""

import functools
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rondel.torch._internals import not_traced, only_inner_frames_traced


class EngineCall(NamedTuple):
    """One call of `backward()` or `torch.autograd.grad` that is not inside another pass."""

    run: Callable[[], Any]
    outputs: Sequence[Any]
    inputs: Sequence[Any]
    accumulates: bool


class _Thread(threading.local):
    outer_task: int | None = None
    """The pass inside which this thread runs a reentrant one, as for a checkpoint."""
    after_run: list[Callable[[], None]] | None = None
    """The running pass's callbacks. Compiled autograd drops those that the engine was given."""


_thread = _Thread()


def intercept(
    around: Callable[[EngineCall], Any], before_inner: Callable[[Sequence[Any]], None]
) -> None:
    """Let `around` make every call of the engine from now on, in the whole process.

    A call inside another pass is only announced, with its outputs, to `before_inner`.
    """
    autograd: Any = torch.autograd

    @functools.wraps(plain := autograd._engine_run_backward)
    @only_inner_frames_traced
    def run_backward(outputs: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
        run = functools.partial(plain, outputs, *args, **kwargs)
        if _thread.after_run is not None or torch._C._current_graph_task_id() >= 0:
            before_inner(outputs)
            return _run_nested(run)
        accumulates = kwargs.get("accumulate_grad", False)
        return around(EngineCall(functools.partial(_run, run), outputs, args[3], accumulates))

    autograd._engine_run_backward = run_backward


@only_inner_frames_traced
def _run(run: Callable[[], Any]) -> Any:
    callbacks = _thread.after_run = []
    try:
        result = run()
        while callbacks:
            callbacks.pop(0)()
        return result
    finally:
        _thread.after_run = None
        callbacks.clear()


@only_inner_frames_traced
def _run_nested(run: Callable[[], Any]) -> Any:
    earlier, _thread.outer_task = _thread.outer_task, running_pass()
    try:
        return run()
    finally:
        _thread.outer_task = earlier


@not_traced
def running_pass() -> int:
    """Return a number for the outermost pass. Call this inside a hook."""
    return torch._C._current_graph_task_id() if _thread.outer_task is None else _thread.outer_task


class EndOfBackward:
    """Calls `at_end` when the running backward pass is over. Make it inside a gradient hook.

    If the pass raises, autograd drops its callbacks without calling them, and `on_abort` is called.
    """

    def __init__(self, at_end: Callable[[], None], *, on_abort: Callable | None = None) -> None:
        callback = _AtEnd(at_end)
        self._callback = weakref.ref(callback, on_abort)
        callback.queue()

    def is_pending(self) -> bool:
        callback = self._callback()
        return callback is not None and not callback.called


class _AtEnd:
    def __init__(self, function: Callable[[], None]) -> None:
        self._function = function
        self._hook: Any = None
        self.called = False

    @not_traced
    def queue(self, *_: object) -> None:
        if self._hook is not None:
            self._hook.remove()
        if _thread.after_run is not None:
            _thread.after_run.append(self)
        if _thread.after_run is None or torch._C._current_graph_task_id() >= 0:
            torch.autograd.Variable._execution_engine.queue_callback(self)

    @not_traced
    def __call__(self) -> None:
        # A reentrant checkpoint runs a pass of its own inside a node of the outer pass.
        outer_node = torch._C._current_autograd_node()
        if outer_node is not None:
            self._hook = outer_node.register_hook(self.queue)
        elif not self.called:
            self.called = True
            self._function()


def accumulates_into(parameters: Sequence[Tensor]) -> bool:
    """Test whether the running pass may write these gradients, as `autograd.grad` never does."""
    if torch.autograd._is_checkpoint_valid():  # The pass was given no list of inputs.
        return True
    edge = torch.autograd.graph.get_gradient_edge
    with torch.enable_grad():
        nodes = [edge(parameter).node for parameter in parameters if parameter.requires_grad]
    try:
        return any(map(torch._C._will_engine_execute_node, nodes))
    except RuntimeError:  # torch raises for an input of torch.autograd.grad.
        return False


def edges_to_leaves(outputs: Iterable[Any]) -> Iterator[tuple[Any, Tensor]]:
    """Yield each leaf of the graph behind these tensors or edges, with a node that has used it."""
    nodes = [output.grad_fn if isinstance(output, Tensor) else output.node for output in outputs]
    seen = set()
    while nodes:
        if (node := nodes.pop()) is not None and node not in seen:
            seen.add(node)
            following: list[Any] = [one for one, _ in node.next_functions]
            yield from ((node, one.variable) for one in following if hasattr(one, "variable"))
            nodes += following


def leaves_behind(outputs: Iterable[Any]) -> list[Tensor]:
    return [leaf for _, leaf in edges_to_leaves(outputs)]
