"""Every private torch API that the package uses, except GradScaler's own members.

tests/torch_support/test_private.py exercises each, so a torch release that moves one fails there.
"""

import contextlib
import functools
import importlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.utils import _python_dispatch, _pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

__all__ = ["TorchDispatchMode"]

Op = Any  # torch._ops.OpOverload
KeySet = Any  # torch._C.DispatchKeySet

_AUTOCAST_CPU = torch._C.DispatchKey.AutocastCPU


# Each (owner, name) pair below is a private function that we patch.
# The function with which `custom_fwd` casts the tensors of one device type.
CUSTOM_FWD_CAST = (torch.amp.autocast_mode, "_cast")

# The method behind `Module.to`, `half` and `float`.
MODULE_CONVERSION = (nn.Module, "_apply")
# How DataParallel copies one module.
REPLICATION = (nn.Module, "_replicate_for_data_parallel")
# The context in which `functional_call` gives a module other weights.
WEIGHT_SWAP = (torch.nn.utils.stateless, "_reparametrize_module")
# What each rank calls at the end of DDP's `join()`.
DDP_JOIN_END = (nn.parallel.DistributedDataParallel, "_sync_final_model")
# Interpolation between two lists of tensors.
LERPS = ((torch, "_foreach_lerp_"), (torch, "_foreach_lerp"))
# The other ops on lists of tensors that a moving average is written with.
LIST_ARITHMETIC = tuple((torch, f"_foreach_{name}") for name in ("add_", "mul_", "sub_", "sub"))
# How `Module.to` reads its arguments.
parse_to = torch._C._nn._parse_to


@contextlib.contextmanager
def without_modes() -> Iterator[None]:
    """Hide the ops inside this from every recorder, tensor subclass and `torch.func` transform."""
    # Setting modes aside is slow, and there are usually none.
    modes = _disable_current_modes() if torch._C._len_torch_dispatch_stack() else contextlib.nullcontext()
    with modes, torch._C.DisableTorchFunction(), torch._C._DisableFuncTorch():
        yield


def without_subclasses() -> Any:
    """A context in which a tensor subclass acts as a plain tensor."""
    return torch._C.DisableTorchFunctionSubclass()


def set_parameter_class(weight: Any, kind: type) -> None:
    """Give a parameter another tensor class in place. It stays a parameter to `isinstance`."""
    weight.__class__ = kind
    if kind is nn.Parameter:
        vars(weight).pop("_is_param", None)
    else:
        vars(weight)["_is_param"] = True


@contextlib.contextmanager
def leavable_anywhere(context: Any) -> Iterator[None]:
    """Enter a context. If it is a torch mode, leaving it drops any modes that a stopped script has put above it."""
    context.__enter__()
    try:
        yield
    finally:
        modes, drop, _ = _stack_functions(context)
        is_mode = isinstance(context, (TorchDispatchMode, torch.overrides.TorchFunctionMode))
        while is_mode and context in modes()[:-1]:
            drop()
        # A mode that was entered on another thread is not this thread's to leave.
        if not is_mode or context in modes():
            context.__exit__(None, None, None)


@contextlib.contextmanager
def set_aside(mode: Any) -> Iterator[None]:
    """Leave a torch mode for a while, wherever it is in its stack, and then enter it again at the same depth."""
    stack = _stack_functions(mode)[0]()
    if mode not in stack:
        yield
        return
    depth = stack.index(mode)
    _at_depth(mode, depth + 1, lambda: mode.__exit__(None, None, None))
    try:
        yield
    finally:
        _at_depth(mode, depth, mode.__enter__)


def place_mode(mode: Any, is_wanted: bool) -> None:
    """Enter or leave a torch mode beneath the script's own modes, so that their `with` blocks still nest properly."""
    stack = _stack_functions(mode)[0]()
    if mode in stack and not is_wanted:
        _at_depth(mode, stack.index(mode) + 1, lambda: mode.__exit__(None, None, None))
    elif is_wanted and mode not in stack:
        # The mode of `set_default_device` must stay at the bottom of the stack.
        default_device = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)
        lower = [one is default_device or type(one).__module__.startswith("fp16doctor.") for one in stack]
        _at_depth(mode, [*lower, False].index(False), mode.__enter__)


def _at_depth(mode: Any, depth: int, action: Callable[[], Any]) -> None:
    """Do `action` with only the lowest `depth` modes of this one's kind on their stack."""
    stack, pop, push = _stack_functions(mode)
    above = [pop() for _ in stack()[depth:]]
    action()
    for other in reversed(above):
        push(other)


def _stack_functions(mode: Any) -> tuple[Any, Any, Any]:
    """The functions that list, pop and push modes of this one's kind."""
    if isinstance(mode, TorchDispatchMode):
        return (
            _python_dispatch._get_current_dispatch_mode_stack,
            _python_dispatch._pop_mode,
            _python_dispatch._push_mode,
        )
    return torch.overrides._get_current_function_mode_stack, torch.overrides._pop_mode, torch.overrides._push_mode


def is_operator(op: Op) -> bool:
    """False for a higher-order op, such as `cond` or flex attention, which a dispatch mode is handed as well."""
    return isinstance(op, torch._ops.OpOverload)


def is_transformed(tensor: torch.Tensor) -> bool:
    """Whether this is the wrapper that `vmap` or `torch.func.grad` puts around a tensor."""
    return bool(torch._C._functorch.is_functorch_wrapped_tensor(tensor))


def is_transforming() -> bool:
    """Whether a `torch.func` transform is running."""
    return torch._C._functorch.peek_interpreter_stack() is not None


def is_lazy_zero(tensor: torch.Tensor) -> bool:
    """Whether this is the tensor with no memory that forward-mode AD uses for a zero tangent."""
    return tensor._is_zerotensor()


def untransformed(tensor: torch.Tensor) -> torch.Tensor:
    """The plain tensor inside the wrappers of `torch.func`."""
    while is_transformed(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor


def custom_backward(node: Any) -> Callable[..., Any] | None:
    """The `backward` of the `autograd.Function` that made this node, if one did."""
    function = getattr(node, "_forward_cls", None)
    return None if function is None else function.backward


def is_repeatable(node: Any) -> bool:
    """Whether the node is one of torch's own that can run twice, with no effect beyond its result."""
    function = getattr(node, "_forward_cls", None)
    return function is None or function is torch.nn.modules._functions.BackwardHookFunction


def runs_users_code(node: Any) -> bool:
    """Whether calling this autograd node may run user code: a custom backward, or a saved tensor's unpack hook.

    Activation checkpointing installs such hooks.
    """
    saved = [getattr(node, name) for name in dir(node) if name.startswith("_raw_saved_")]
    tensors = [tensor for item in saved for tensor in (item if isinstance(item, tuple) else (item,))]
    # Torch 2.7 does not tell whether a tensor has hooks, so there any may.
    return not callable(node) or any(getattr(tensor, "unpack_hook", True) is not None for tensor in tensors)


def cond_op() -> tuple[Any, str]:
    """The module and the name of the op that `torch.cond` compiles a call to."""
    return importlib.import_module("torch._higher_order_ops.cond"), "cond_op"


def set_enabled(autocast: torch.autocast, enabled: bool) -> None:
    autocast._enabled = enabled


def is_enabled(autocast: torch.autocast) -> bool:
    return bool(autocast._enabled)


@contextlib.contextmanager
def scaler_switched_off(scaler: Any) -> Iterator[None]:
    before, scaler._enabled = scaler._enabled, False
    try:
        yield
    finally:
        scaler._enabled = before


def caches_weights(autocast: torch.autocast) -> bool:
    return bool(autocast._cache_enabled)


def device_of(scaler: torch.amp.GradScaler) -> str:
    return scaler._device


def was_told_to_skip(optimizer: Any) -> bool:
    """Whether a scaler has flagged an overflow to a fused optimizer, whose `step` is called but does nothing."""
    return bool(getattr(optimizer, "found_inf", False))


def saved_tensor_hooks() -> tuple[Callable[..., Any], Callable[..., Any]] | None:
    """The pack and unpack hooks that are in force. None if there are none, and always in torch 2.7."""
    top = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", None)
    hooks: Any = top and top(False)
    return hooks or None


def forward_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def ops_with_kernel(dispatch_key: str) -> list[str]:
    """The names of the aten ops that have a kernel for this dispatch key."""
    names = torch._C._dispatch_get_registrations_for_dispatch_key(dispatch_key)
    return [name.removeprefix("aten::") for name in names if name.startswith("aten::")]


@functools.cache
def is_composite(op: Op) -> bool:
    """Whether this aten op is CompositeImplicitAutograd: written in terms of other ops."""
    keys, has = torch._C.DispatchKey, functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    return op.namespace == "aten" and torch._C._dispatch_has_kernel(op.name()) and has(keys.CompositeImplicitAutograd)


def run_as_parts(op: Op, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run a composite op through the ops that it is made of. NotImplemented for any other op."""
    return op.decompose(*args, **kwargs)


def autocast_excluded() -> Any:
    """A context in which autocast is off on every device. Unlike `torch.autocast`, no listener of a Loop sees it."""
    return torch._C._DisableAutocast()


def cpu_autocast_excluded() -> Any:
    """A context in which ops pass over the CPU's autocast kernels."""
    return torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(_AUTOCAST_CPU))


def unregister(library: torch.library.Library) -> None:
    library._destroy()


@contextlib.contextmanager
def dynamo_follows_module_calls() -> Iterator[None]:
    """Make Dynamo trace `nn.Module.__call__`. It goes straight to `forward` if it takes that for torch's own."""
    variables: Any = importlib.import_module("torch._dynamo.variables.nn_module")
    stock, variables.unpatched_nn_module_call = variables.unpatched_nn_module_call, None
    try:
        yield
    finally:
        variables.unpatched_nn_module_call = stock


def forget_dispatch(op: Op) -> None:
    """Clear the op's cache in the Python dispatcher, which the compiler uses, after its kernels have changed."""
    op._dispatch_cache.clear()


def replace_kernel(library: torch.library.Library, name: str, kernel: Callable[..., Any], key: str) -> None:
    """Register a kernel in place of an existing one. From torch 2.8 on, that must be asked for."""
    takes_leave = "allow_override" in inspect.signature(library.impl).parameters
    library.impl(name, kernel, key, **{"allow_override": True} if takes_leave else {})


def finished_work() -> Any:
    """A completed c10d Work, boxed as a collective's kernel must return it."""
    done: torch.futures.Future[None] = torch.futures.Future()
    done.set_result(None)
    c10d: Any = torch._C._distributed_c10d
    return c10d._create_work_from_future(done).boxed()


def process_group(boxed: Any) -> Any:
    """The ProcessGroup that a collective's kernel was given."""
    return torch.distributed.ProcessGroup.unbox(boxed)


def detach_reducer(ddp: nn.parallel.DistributedDataParallel) -> None:
    """Keep DDP from exchanging the gradients of any later backward pass."""
    ddp._remove_autograd_hooks()


def result_count(op: Op) -> int:
    return len(op._schema.returns)


def argument_names(op: Op) -> list[str]:
    return [argument.name for argument in op._schema.arguments]


def mutates(op: Op) -> bool:
    return bool(op._schema.is_mutable)


def latest_node_number() -> int:
    """Inside a dispatch mode, the number of the autograd node made for the op being run."""
    return int(torch._C._autograd._get_sequence_nr()) - 1


def node_number(node: Any) -> int:
    return int(node._sequence_nr())


def running_node() -> Any:
    """The autograd node whose backward is running, or None."""
    return torch._C._current_autograd_node()


def version(tensor: torch.Tensor) -> int:
    """The tensor's version counter, which each in-place write raises."""
    return tensor._version


def pytree_parts(value: Any) -> tuple[list[Any], Callable[[list[Any]], Any]] | None:
    """One level of a container that pytree knows: its items, and how to build another from new ones."""
    # Every call's arguments come here, and pytree is slow to tell these from a named tuple.
    if type(value) is tuple:
        return list(value), tuple
    node = _pytree.SUPPORTED_NODES.get(kind := _pytree._get_node_type(value))
    if node is None:
        return None
    items, context = node.flatten_fn(value)
    return items, functools.partial(_unflatten, kind, context)


def _unflatten(kind: type, context: Any, items: list[Any]) -> Any:
    return _pytree.SUPPORTED_NODES[kind].unflatten_fn(items, context)


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """The module's live table of weights, which can hold a computed tensor where `setattr` would refuse one."""
    return module._parameters


def is_replica(module: nn.Module) -> bool:
    """Whether DataParallel made this copy for one forward pass."""
    return bool(getattr(module, "_is_replica", False))


def weight_tables(module: nn.Module) -> list[dict[str, Any]]:
    """The dicts that hold the module's own weights. DataParallel and FSDP1 make plain attributes of them."""
    is_plain = is_replica(module) or getattr(module, "_is_fsdp_managed_module", False)
    return [module._parameters, vars(module)] if is_plain else [module._parameters]


def is_checkpoint_or_fsdp1_wrapper(module: nn.Module) -> bool:
    return "_checkpoint_wrapped_module" in module._modules or "_fsdp_wrapped_module" in module._modules


def is_fsdp1_shard(weight: torch.Tensor) -> bool:
    return bool(getattr(weight, "_fsdp_flattened", False) or getattr(weight, "_is_flat_param", False))


def running_ddp() -> Any:
    """The DistributedDataParallel whose forward pass is running, or None."""
    return nn.parallel.DistributedDataParallel._get_active_ddp_module()


def allows_uneven_inputs(ddp: Any) -> bool:
    """Whether it is under `join()`, where a rank that has run out of batches answers only DDP's own messages."""
    return bool(ddp._join_config.enable)


@contextlib.contextmanager
def step_hooks_around(optimizer: Any, stand_in: Any) -> Iterator[None]:
    """Run the optimizer's own step hooks once around this block, on `stand_in`, and not at each `step()` inside."""
    before, after = optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks
    for hook in list(before.values()):
        hook(stand_in, (stand_in,), {})
    optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks = {}, {}
    try:
        yield
    finally:
        optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks = before, after
    for hook in list(after.values()):
        hook(stand_in, (stand_in,), {})


def is_whole_backward() -> bool:
    """Inside a backward pass: whether it is `.backward()`, and not `autograd.grad` for chosen inputs."""
    return bool(torch.autograd._is_checkpoint_valid())


def hook_tables(model: nn.Module) -> list[dict[int, Any]]:
    """The forward and backward hooks of each module, and those of all modules."""
    kinds = ("forward_pre_hooks", "forward_hooks", "backward_pre_hooks", "backward_hooks")
    own = [getattr(module, f"_{kind}") for module in model.modules() for kind in kinds]
    return own + [getattr(nn.modules.module, f"_global_{kind}") for kind in kinds]


def own_buffers(module: nn.Module) -> dict[str, Any]:
    """The module's live table of buffers."""
    return module._buffers


def copy_all(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    if targets:
        torch._foreach_copy_(targets, sources)


def multiply_all(tensors: list[torch.Tensor], factor: torch.Tensor) -> None:
    """Multiply each tensor in place by a 0-dim factor. They may be on several devices."""
    for device in {tensor.device for tensor in tensors}:
        torch._foreach_mul_([tensor for tensor in tensors if tensor.device == device], factor.to(device))


def compiled_original(module: nn.Module) -> nn.Module | None:
    """The module inside a `torch.compile` wrapper."""
    return children(module).get("_orig_mod")


def graph_being_fused(tensor: torch.Tensor) -> tuple[str, torch.fx.Graph] | None:
    """If AOTAutograd is tracing this tensor, to make one autograd node: the compilation's id, and Dynamo's graph."""
    translator = getattr(torch._dynamo.symbolic_convert.tls, "current_tx", None)
    if translator is None or not isinstance(tensor, torch._subclasses.functional_tensor.FunctionalTensor):
        return None
    return str(torch._guards.CompileContext.current_compile_id()), translator.output.root_tracer.graph


def traced_outputs(graph: torch.fx.Graph) -> list[Any]:
    """The fake values that one of Dynamo's graphs returns, with their autograd history. Empty if it is unfinished."""
    results = [result for node in graph.find_nodes(op="output") for result in node.args[0]]
    return [getattr(result, "meta", {}).get("example_value") for result in results]


def compiled_outputs(node: Any) -> tuple[str | None, list[int]] | None:
    """For the node of a compiled graph: its compilation's id, and the input of the node that each output feeds.

    Older releases of torch record no id.
    """
    meta: Any = getattr(getattr(node, "_forward_cls", None), "metadata", None)
    if not hasattr(meta, "output_info"):
        return None
    # Mutated inputs come first, and last the bases of outputs that are returned as views.
    first, count = meta.num_mutated_inp_runtime_indices, len(meta.output_info)
    offsets = {"alias_of_intermediate_save_as_output": count, "alias_of_intermediate": count}
    offsets["alias_of_intermediate_base_is_user_output"] = 0
    inputs = [
        first + (offsets[info.output_type.name] + info.base_idx if info.output_type.name in offsets else at)
        for at, info in enumerate(meta.output_info)
    ]
    return getattr(meta, "compile_id_str", None), inputs


def allow_recompiles(more: int) -> None:
    """Raise Dynamo's limits on recompiling by this many. A negative number lowers them again."""
    torch._dynamo.config.recompile_limit += more
    torch._dynamo.config.accumulated_recompile_limit += more


def children(module: nn.Module) -> dict[str, nn.Module | None]:
    """The module's children by name. Unlike `named_children`, this lists a shared child under each of its names."""
    return dict(module._modules.items())


def child(module: nn.Module, name: str) -> nn.Module | None:
    """One child, or None. Unlike `getattr`, this runs none of the module's code, so it is safe while that is built."""
    return module._modules.get(name)


def is_compiled_in_place(module: nn.Module) -> bool:
    """Whether `module.compile()` was called."""
    return module._compiled_call_impl is not None


def has_stepped(scheduler: Any) -> bool:
    """Whether a learning-rate scheduler has made a step, counting the one that its constructor makes."""
    return hasattr(scheduler, "_last_lr")
