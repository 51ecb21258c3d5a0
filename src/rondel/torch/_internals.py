"""Wraps the private functions of torch that Rondel calls, so that they are in one place."""

import contextlib
import functools
import inspect
import itertools
import operator
import traceback
import types
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar, cast

import torch
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.utils import _device, _python_dispatch, _pytree
from torch.utils.hooks import RemovableHandle

# Older versions never call a hook that is added to the running node, and weights would go wrong.
if torch.__version__ < "2.8.0a0":
    raise ImportError(f"Rondel needs torch 2.8 or later, but this is {torch.__version__}")


Function = TypeVar("Function", bound=Callable)


def not_traced(function: Function) -> Function:
    """Make `torch.compile` break its graph at the function, and compile nothing inside it.

    Unlike `never_compiled` this adds no wrapper, so a call costs no more than before.
    """
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    vars(function)["_torchdynamo_disable"] = True
    return function


def only_inner_frames_traced(function: Function) -> Function:
    """Keep `torch.compile` out of the function itself, but not out of the code that it calls."""
    frames: Any = torch._C._dynamo.eval_frame
    strategy = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.DEFAULT)
    frames.set_code_exec_strategy(function.__code__, strategy)
    return function


def is_prefetching() -> bool:
    """Test whether a sampler is being run by a `DataLoader` that has workers."""
    return any(
        frame.f_code.co_name == "_try_put_index"
        for frame, _ in traceback.walk_stack(inspect.currentframe())
    )


def share_storage(tensors: Sequence[torch.Tensor]) -> bool:
    """Test whether another tensor uses the memory of any of these.

    Autograd may store a view as a gradient while other nodes still have to read what it views.
    """
    private: Any = torch._C
    users = private._storage_Use_Count
    if sum(map(users, map(private._storage_address, tensors))) == len(tensors):
        return False
    # The other user may be a Python object that torch keeps for the storage, which does no harm.
    storages = [tensor.untyped_storage() for tensor in tensors]
    return any(users(storage._cdata) > 2 for storage in storages)


def version(tensor: torch.Tensor) -> int:
    """Return a counter that grows whenever torch changes the tensor in place."""
    return tensor._version


versions = functools.partial(map, operator.attrgetter("_version"))
"""Yields the `version` of many tensors, and runs no Python for each."""

data_of: Callable[[torch.Tensor], torch.Tensor] = torch.Tensor.data.__get__  # type: ignore[attr-defined]
"""Returns `tensor.data`, without the wrapper that `gradient_watch` puts in its place."""


class WrappedAttribute:
    """Takes the place of a native attribute of `Tensor`. A subclass says what more it does.

    On the class it still gives the native attribute, by which torch's subclasses know it.
    """

    def __init__(self, name: str) -> None:
        self._name, self.plain = name, getattr(torch.Tensor, name)

    def install(self) -> None:
        if self._name not in vars(torch.Tensor):
            setattr(torch.Tensor, self._name, self)

    def remove(self) -> None:
        if vars(torch.Tensor).get(self._name) is self:
            delattr(torch.Tensor, self._name)

    @not_traced
    def __get__(self, tensor: Any, _: object = None) -> Any:
        return self.plain.__get__(tensor, torch.Tensor)

    @not_traced
    def __delete__(self, tensor: Any) -> None:
        self.plain.__delete__(tensor)


def same_storage(one: torch.Tensor, other: torch.Tensor) -> bool:
    private: Any = torch._C
    return private._is_alias_of(one, other)


def storage_of(tensor: torch.Tensor) -> int:
    """Return a number that tensors share if they share a storage, even one of no bytes."""
    return tensor.untyped_storage()._cdata


def alias_constructor(wrapper: Callable, name: str) -> None:
    """Make `torch.device` blocks and TorchScript treat a wrapper as torch's own constructor."""
    _device._device_constructors().add(wrapper)
    if name != "asarray":
        torch.jit._builtins._register_builtin(wrapper, f"aten::{name}")


def base_of(view: torch.Tensor) -> torch.Tensor:
    return view if view._base is None else view._base


def flattened(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    return torch._utils._flatten_dense_tensors(tensors)


def copy_from_flat(tensors: list[torch.Tensor], flat: torch.Tensor) -> None:
    torch._foreach_copy_(tensors, torch._utils._unflatten_dense_tensors(flat, tensors))


def hook_tables(parameter: Any) -> tuple[dict[int, Callable], dict[int, Callable]]:
    """Return the hooks that run before a parameter's gradient is accumulated, and after."""
    return parameter._backward_hooks or {}, parameter._post_accumulate_grad_hooks or {}


def replace_inner(decorated: Callable, wrap: Callable[[Callable], Callable]) -> None:
    """Wrap the function inside a decorator's closure. Earlier imports of it see the change too."""
    (cell,) = cast(Any, decorated).__closure__
    cell.cell_contents = wrap(cell.cell_contents)


def timeout_of(group: Any) -> float:
    """Return the time limit of one of torch's groups in seconds, if its back end tells it."""
    for device in group._device_types:
        options = getattr(group._get_backend(device), "options", None)
        if timeout := getattr(options, "_timeout", None):
            return timeout.total_seconds()
    return float("inf")


def is_transformed() -> bool:
    """Test whether the caller runs under a transform of `torch.func`."""
    return torch._C._are_functorch_transforms_active()


def is_norm(layer: torch.nn.Module) -> bool:
    if isinstance(layer, torch.jit.ScriptModule):  # A scripted layer has lost its class.
        return hasattr(layer, "running_mean") and hasattr(layer, "running_var")
    return isinstance(layer, torch.nn.modules.batchnorm._NormBase)


class VersionedRef:
    """Tells later what has become of a tensor, and does not keep it alive."""

    __slots__ = ("_version", "tensor")

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor, self._version = weakref.ref(tensor), version(tensor)

    def is_gone(self) -> bool:
        return self.tensor() is None

    def is_changed(self) -> bool:
        """Test whether the tensor still exists, and has been changed in place."""
        return (tensor := self.tensor()) is not None and version(tensor) != self._version


def runs_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    hooked = getattr(type(optimizer).step, "hooked", False)
    return hooked and "_optimizer_step_pre_hooks" in vars(optimizer)


def hooks_may_be_lost() -> bool:
    """Test whether a cast gives a parameter new contents, for which autograd has no hooks."""
    return torch.__future__.get_swap_module_params_on_conversion()


def attach_hooks_again(parameter: Any) -> None:
    if hooks_may_be_lost():
        parameter._post_accumulate_grad_hooks = parameter._post_accumulate_grad_hooks


def run_first(hook: RemovableHandle) -> RemovableHandle:
    cast(Any, hook.hooks_dict_ref()).move_to_end(hook.id, last=False)
    return hook


def run_last(hook: Any) -> None:
    """Move a hook behind the others, unless it is None or has been removed."""
    if hook is not None and hook.id in (hooks := hook.hooks_dict_ref()):
        hooks.move_to_end(hook.id)


SCALER_ATTRIBUTES = "grad_scale", "found_inf"
"""A `GradScaler` sets these for one step, on an optimizer that takes scaled gradients."""


def scaler_inputs(optimizer: torch.optim.Optimizer) -> list[torch.Tensor | None]:
    """Return the loss scale and the overflow flag that a `GradScaler` has set for this step."""
    return [vars(optimizer).get(name) for name in SCALER_ATTRIBUTES]


def takes_scaled_gradients(optimizer: torch.optim.Optimizer) -> bool:
    return getattr(optimizer, "_step_supports_amp_scaling", False)


def take_scaled_gradients(optimizer: Any, *, takes: bool) -> None:
    optimizer._step_supports_amp_scaling = takes


def scale_of(scaler: torch.amp.GradScaler | None) -> torch.Tensor | None:
    """Return the loss scale as a tensor. `get_scale` would make the host wait for the GPU."""
    return None if scaler is None or not scaler.is_enabled() else scaler._scale


def step_without_hooks(copy: torch.optim.Optimizer) -> None:
    cast(Any, type(copy).step).__wrapped__(copy)


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Hide the block from the caller's trace, transform or dispatch mode."""
    private: Any = torch._C
    trace = private._get_tracing_state()
    private._set_tracing_state(None)
    try:
        with temporarily_clear_interpreter_stack(), _python_dispatch._disable_current_modes():
            yield
    finally:
        private._set_tracing_state(trace)


never_compiled = torch._disable_dynamo
"""The public decorator would import the compiler along with Rondel, which takes seconds."""


plain_tensors = torch._C.DisableTorchFunctionSubclass
"""In this block, torch calls no subclass's `__torch_function__`."""


def hollow(
    kind: Any, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device: Any
) -> Any:
    """Return a tensor of the subclass that has this form, but no memory."""
    return torch.Tensor._make_wrapper_subclass(kind, shape, strides, dtype=dtype, device=device)


set_data: Callable[[torch.Tensor, torch.Tensor], None] = torch.Tensor.data.__set__  # type: ignore[attr-defined]


def arguments_of(op: Any, args: tuple, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments that one of the dispatcher's operations was given, by their names."""
    return (
        dict(zip((argument.name for argument in op._schema.arguments), args, strict=False)) | kwargs
    )


def unscale_(gradients: list[torch.Tensor], found_inf: torch.Tensor, factor: torch.Tensor) -> None:
    torch._amp_foreach_non_finite_check_and_unscale_(gradients, found_inf, factor)


def norms_of(tensors: list[torch.Tensor], order: float, dtype: torch.dtype) -> list[torch.Tensor]:
    return list(torch._foreach_norm(tensors, order, dtype=dtype))


def scale_(tensors: Sequence[torch.Tensor], factor: torch.Tensor) -> None:
    """Multiply many tensors by one number, with few kernels."""
    if factor.is_cuda or factor != 1:
        for (dtype, device), some in itertools.groupby(tensors, lambda t: (t.dtype, t.device)):
            wide = torch.promote_types(dtype.to_real(), torch.float32)
            torch._foreach_mul_(list(some), factor.to(device, wide))


no_torch_function = torch._C._disabled_torch_function_impl
"""With this as its `__torch_function__`, a subclass sees only the dispatcher's operations."""


def is_accumulating() -> bool:
    """Test whether autograd is adding to a parameter's gradient, in this thread."""
    return type(torch._C._current_autograd_node()).__name__ == "AccumulateGrad"


def map_tensors(function: Callable[[torch.Tensor], Any], values: Any) -> Any:
    """Apply the function to every tensor in nested lists, tuples and dicts."""
    return _pytree.tree_map_only(torch.Tensor, function, values)


def tensors_in(*values: object) -> list[torch.Tensor]:
    return [leaf for leaf in _pytree.tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def _is_hook_table(name: str) -> bool:
    return name.startswith("_optimizer_") and name.endswith("_hooks")


def shallow_copy(
    optimizer: torch.optim.Optimizer,
    plain: Any,
    groups: list[dict[str, Any]],
    state: Any,
    into: torch.optim.Optimizer | None = None,
) -> torch.optim.Optimizer:
    """Return a shallow copy of class `plain`, with no hooks, and without a scheduler's `step`.

    `into` is an empty object of the class, to be filled in place of a new one.
    """
    copy = object.__new__(plain) if into is None else into
    vars(copy).update(
        {name: OrderedDict() if _is_hook_table(name) else v for name, v in vars(optimizer).items()},
        param_groups=groups,
        state=state,
    )
    vars(copy).pop("step", None)
    return copy


def take_attributes(optimizer: torch.optim.Optimizer, copy: torch.optim.Optimizer) -> None:
    """Copy back the attributes that a step on the shallow copy may have changed."""
    apart = "param_groups", "state", *SCALER_ATTRIBUTES
    vars(optimizer).update(
        {name: v for name, v in vars(copy).items() if not (name in apart or _is_hook_table(name))}
    )


def has_cuda() -> bool:
    return hasattr(torch._C, "_cuda_getCurrentRawStream")


def current_stream(ordinal: int) -> int:
    """Return the address of a GPU's current stream. The public call outlasts a whole hook."""
    return torch._C._cuda_getCurrentRawStream(ordinal)


def stream_reader(ordinal: int) -> Callable[[], int]:
    """Return `current_stream` as a function of no arguments, which runs no Python."""
    return functools.partial(torch._C._cuda_getCurrentRawStream, ordinal)


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() >= 0


LOADS_ON_META = hasattr(torch.serialization, "_is_meta_location")
"""True if `torch.load` reads no tensor for the meta device, and notes where each one lies."""


def offsets_in_file(path: str) -> Callable[[torch.Tensor], int | None]:
    """torch calculates a tensor's offset, which is wrong if a tool has packed the file again."""
    archive: Any = cast(Any, torch._C).PyTorchFileReader(path)
    starts = set(map(archive.get_record_offset, archive.get_all_records()))

    def offset_of(tensor: torch.Tensor) -> int | None:
        start: Any = getattr(tensor.untyped_storage(), "_checkpoint_offset", None)
        return start + tensor.storage_offset() * tensor.itemsize if start in starts else None

    return offset_of


def next_node_number() -> int:
    """Autograd numbers the nodes that a thread makes, in their order."""
    return cast(Any, torch._C._autograd)._get_sequence_nr()


def number_of(node: Any) -> int:
    return node._sequence_nr()


def is_called_by_autograd() -> bool:
    """Test whether native code in a backward pass has called Rondel, with no Python between."""
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").startswith("rondel."):
        frame = frame.f_back
    in_node = torch._C._current_autograd_node() is not None
    return in_node and (frame is None or frame.f_code.co_name == "_engine_run_backward")


def at_end_of_pass(callback: Callable[[], None]) -> None:
    """Run the callback when the running pass ends, even if that is a reentrant one."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def typed_future(tensors: list[torch.Tensor]) -> Any:
    """Return a complete future in which C++ finds a list of tensors, and not a Python object."""
    return cast(Any, torch._C).fork(lambda: tensors)


def settled(tensor: torch.Tensor) -> torch.Tensor:
    """Return the plain tensor behind the result of a functional collective."""
    is_pending = type(tensor).__name__ == "AsyncCollectiveTensor"
    return cast(Any, tensor).trigger_wait() if is_pending else tensor


def factor_of(op: Any) -> Any:
    """Return the number or tensor by which a `PREMUL_SUM` multiplies."""
    return op.__getstate__()[1]


BatchNorm = torch.nn.modules.batchnorm._BatchNorm
"""The base of torch's batch norms, by which other libraries know one."""


def follow_profiler(listener: Callable[[Any], None]) -> None:
    """Pass on the native class of an event when a profiler starts, and `None` when it stops."""
    profiler: Any = torch.autograd.profiler
    plain = profiler._set_is_profiler_enabled

    def set_enabled(enable: bool) -> None:  # noqa: FBT001
        plain(enable)
        listener(torch._C._profiler._RecordFunctionFast if enable else None)

    profiler._set_is_profiler_enabled = set_enabled
    set_enabled(profiler._is_profiler_enabled)


WAITS_FOR_DATA = (
    (torch.utils.data.DataLoader, "__iter__"),
    (torch.utils.data.dataloader._BaseDataLoaderIter, "__next__"),
)
"""A loop waits in these methods for a `DataLoader`: to start its workers, and for each batch."""


def local_of(tensor: torch.Tensor) -> torch.Tensor:
    """Return this rank's part of a DTensor, outside autograd, or else the tensor itself."""
    return getattr(tensor, "_local_tensor", tensor)


def root_mesh_of(mesh: Any) -> Any:
    """Return the device mesh of which this one is a slice, or else the mesh itself."""
    if hasattr(mesh, "_get_root_mesh"):
        return mesh._get_root_mesh()
    return cast(Any, torch.distributed.device_mesh)._mesh_resources.get_root_mesh(mesh)


def wrap_unscaling(wrap: Callable[[Callable], Callable]) -> None:
    """Wrap the method in which a `GradScaler` goes through an optimizer's gradients.

    That method takes the scaler and the optimizer first, and returns each device's overflow flag.
    """
    scaler: Any = torch.amp.GradScaler
    scaler._unscale_grads_ = wrap(scaler._unscale_grads_)


def handle_dtensor_item(read: Callable[[torch.Tensor], Any]) -> None:
    """Let `read` turn a DTensor of one element into a number, for `item()`, `float()` and `if`."""
    from torch.distributed.tensor import DTensor

    handlers: Any = DTensor._op_dispatcher._custom_op_handlers
    handlers[torch.ops.aten._local_scalar_dense.default] = lambda _, args, __: read(args[0])


def check_failed_dtensor_writes(check: Callable[..., None]) -> None:
    """Show `check` the arguments of an operation on DTensors that ends in a bare assertion."""
    from torch.distributed.tensor import DTensor

    tail: Any = getattr(type(DTensor._op_dispatcher), "_dispatch_fast_path_python_tail", None)
    if tail is None:
        return
    plain = types.FunctionType(tail.__code__, tail.__globals__, argdefs=tail.__defaults__)

    def finish(dispatcher: Any, operation: Any, args: tuple, *rest: Any) -> Any:
        try:
            return plain(dispatcher, operation, args, *rest)
        except AssertionError:
            check(*args)
            raise

    def forward(*args: Any, to: Callable = finish) -> Any:
        return to(*args)

    # torch's C++ keeps the method that it has first found, so only new code in that is seen.
    tail.__code__, tail.__kwdefaults__ = forward.__code__, forward.__kwdefaults__


def watch_passes(
    check: Callable[[Sequence[Any]], None], explain: Callable[[BaseException, Sequence[Any]], None]
) -> None:
    """Show `check` the `inputs` of each `backward()` and `torch.autograd.grad` that has some.

    `explain` sees the error of a pass that fails, and the tensors from which it has started.
    """
    autograd: Any = torch.autograd

    @functools.wraps(plain := autograd._engine_run_backward)
    @only_inner_frames_traced
    def run_backward(*args: Any, **kwargs: Any) -> Any:
        if inputs := args[4]:
            check(inputs)
        try:
            return plain(*args, **kwargs)
        except RuntimeError as error:
            explain(error, args[0])
            raise

    autograd._engine_run_backward = run_backward


def replace_contents(tensor: torch.Tensor, new: torch.Tensor) -> None:
    """Keep the object, and take all else from `new`. `swap_tensors` refuses a recurrent layer's."""
    cast(Any, torch._C)._swap_tensor_impl(tensor, new.requires_grad_(tensor.requires_grad))


def allocate_meta(module: torch.nn.Module, device: torch.device) -> None:
    """Do what `to_empty` does, but only to the tensors that are on the meta device."""
    module._apply(lambda t: torch.empty_like(t, device=device) if t.is_meta else t)


def own_parameters(module: torch.nn.Module) -> dict[str, Any]:
    """Return the table in which a module looks up its parameters."""
    return module._parameters


def set_own_parameters(module: torch.nn.Module, table: dict[str, Any]) -> None:
    vars(module)["_parameters"] = table


def own_buffers(module: torch.nn.Module) -> dict[str, Any]:
    return module._buffers


def is_saved(module: torch.nn.Module, buffer: str) -> bool:
    """Test whether the module's `state_dict()` has this buffer of its own."""
    return buffer not in module._non_persistent_buffers_set


class FsdpState:
    """What FSDP2 keeps for a module that has been given to `fully_shard`."""

    def __init__(self, module: Any) -> None:
        self._state = module._get_fsdp_state()
        self.groups = list(map(FsdpGroup, _groups_of(self._state)))

    def prepare(self) -> None:
        """Make this module the root, as its first forward pass would."""
        if self._state._is_root is None:
            with torch.inference_mode(mode=False), torch.no_grad():  # It may copy the shards.
                self._state._lazy_init()

    @property
    def has_failed_pass(self) -> bool:
        """True if a backward pass has begun and not ended. Ask this outside any such pass."""
        return self._state._state_ctx.post_backward_final_callback_queued

    def forget_passes(self) -> None:
        """Go back to the state between passes, which FSDP does not after an exception."""
        shared = self._state._state_ctx
        shared.iter_forward_root, shared.post_backward_final_callback_queued = None, False
        for state in shared.all_states:
            state._training_state = idle = type(state._training_state).IDLE
            for group in _groups_of(state):
                group._training_state = idle

    @property
    def is_in_forward(self) -> bool:
        return self._state._training_state.name == "FORWARD"

    def enter(self, module: torch.nn.Module, args: tuple, kwargs: dict) -> tuple[tuple, dict]:
        """Do what FSDP does before the forward pass, for a call of a module inside this one."""
        return self._state._pre_forward(module, args, kwargs)

    def leave(self, module: torch.nn.Module, args: tuple, output: Any) -> Any:
        return self._state._post_forward(module, args, output)

    def treat_as_output(self, tensor: torch.Tensor) -> None:
        """Gather the module's weights when a backward pass reaches this tensor."""
        tensor.register_hook(self._state._pre_backward)


def _groups_of(state: Any) -> list[Any]:
    if hasattr(state, "_fsdp_param_groups"):
        return state._fsdp_param_groups
    return list(filter(None, [state._fsdp_param_group]))  # Older versions have at most one.


class FsdpGroup:
    """The parameters that FSDP2 gathers and reduces together."""

    def __init__(self, group: Any) -> None:
        self._group, self._members = group, group.fsdp_params

    @property
    def owner(self) -> Any:
        """An object that lives as long as the group does."""
        return vars(self._group).get("_rondel_owner")

    def intercept(self, owner: Any) -> None:
        """Have FSDP call the owner's methods, each with a function that does the plain work."""
        group = self._group
        group._rondel_owner, group.reduce_scatter_unused_params = owner, False
        for name, around in {
            "unshard": owner.around_gather,
            "wait_for_unshard": owner.around_arrival,
            "pre_forward": owner.around_forward_start,
            "post_forward": owner.around_forward_end,
            "pre_backward": owner.around_backward_start,
            "post_backward": owner.around_reduce,
        }.items():
            setattr(group, name, functools.partial(_call_around, around, getattr(group, name)))

    def shards(self) -> list[torch.Tensor]:
        return [member.sharded_param for member in self._members]

    def wholes(self) -> list[torch.Tensor | None]:
        """Return the parameters that the passes use. They exist from the first gather on."""
        return [getattr(member, "_unsharded_param", None) for member in self._members]

    def has_gradients(self) -> list[bool]:
        """Say of each parameter whether this rank holds a gradient that is still to be reduced."""
        return [
            member.unsharded_accumulated_grad is not None
            or (whole is not None and whole.grad is not None)
            for member, whole in zip(self._members, self.wholes(), strict=True)
        ]

    @property
    def reduces(self) -> bool:
        """False after `set_requires_gradient_sync(False)`."""
        return self._group.reduce_grads

    @property
    def is_gathered(self) -> bool:
        return self._group.is_unsharded

    @property
    def would_gather(self) -> bool:
        """True if a request for the weights would start a collective now."""
        group = self._group
        is_unwanted = not group.unshard_in_backward and group._training_state.name == "PRE_BACKWARD"
        return group._all_gather_result is None and not (group.is_unsharded or is_unwanted)

    def show(self, *, shards: bool) -> None:
        """Put the shards or the gathered weights into the modules, and free nothing."""
        for member in self._members:
            member._setattr_on_modules(member.sharded_param if shards else member._unsharded_param)

    def free(self) -> None:
        """Drop the gathered weights, also those that were fetched ahead."""
        self._group.wait_for_unshard()
        self._group._to_sharded()

    def gather_for_others(self) -> None:
        """Take part in a gather that only other ranks need, and keep this rank's state."""
        group, plain = self._group, type(self._group)
        if group._use_post_forward_mesh:
            raise RuntimeError(
                "the ranks run different modules, which Rondel cannot follow when fully_shard's "
                "reshard_after_forward is a number. Make it True or False."
            )
        if group.is_sharded and group._all_gather_result is None:
            with self._idle():
                plain.unshard(group)
                self.free()
            return
        with self._idle(), contextlib.ExitStack() as stack:
            sharded = type(group._sharded_state).SHARDED
            stack.enter_context(_replaced(group, _sharded_state=sharded, _all_gather_result=None))
            for member in self._members:
                stack.enter_context(_replaced(member, sharded_state=sharded))
            plain.unshard(group)

    def reduce_now(self) -> None:
        """Reduce the gradients that this rank holds, wherever the unit is in its passes."""
        group = self._group
        with self._idle(), _replaced(group, reshard_after_backward=False, reduce_grads=True):
            type(group).post_backward(group)
        group._wait_for_post_backward()

    def _idle(self) -> contextlib.AbstractContextManager:
        """In this state FSDP gathers on the current stream."""
        return _replaced(self._group, _training_state=type(self._group._training_state).IDLE)


@not_traced
def _call_around(around: Callable, plain: Callable, *args: Any, **kwargs: Any) -> Any:
    return around(functools.partial(plain, *args, **kwargs))


@contextlib.contextmanager
def _replaced(owner: object, **attributes: object) -> Iterator[None]:
    earlier = {name: getattr(owner, name) for name in attributes}
    vars(owner).update(attributes)
    try:
        yield
    finally:
        vars(owner).update(earlier)
