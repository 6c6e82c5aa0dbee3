"""If torch moves one of its private APIs, the test that fails here names it."""

import inspect

import torch
import torch.utils.checkpoint
from torch import nn

from fp16doctor.torch_support import private

aten = torch.ops.aten


def test_a_parameter_can_take_another_class_and_have_it_ignored():
    class Other(torch.Tensor):
        pass

    private.set_parameter_class(weight := nn.Parameter(torch.ones(1)), Other)
    assert (isinstance(weight, nn.Parameter), type(weight * 2)) == (True, Other)
    with private.without_subclasses():
        assert type(weight * 2) is torch.Tensor


def test_a_compiled_node_is_matched_with_dynamos_graph():
    graphs = []

    @torch.compiler.allow_in_graph
    def noted(x):
        graphs.extend(filter(None, [private.graph_being_fused(x)]))
        return x.sin()

    _, second = torch.compile(lambda x: (noted(x), x.sum()), backend="aot_eager")(torch.ones(3, requires_grad=True))
    compilation, places = private.compiled_outputs(second.grad_fn)
    assert compilation in (graphs[0][0], None)
    assert places[1] == second.output_nr
    assert [output.grad_fn.name() for output in private.traced_outputs(graphs[0][1])] == [
        "SinBackward0",
        "SumBackward0",
    ]


def test_the_dispatcher_lists_kernels_and_schemas():
    assert "mm" in private.ops_with_kernel("AutocastCPU")
    assert private.run_as_parts(aten.square.default, (torch.tensor(3),), {}) == 9
    assert private.run_as_parts(aten.neg.default, (torch.tensor(3),), {}) is NotImplemented
    assert (private.is_composite(aten.square.default), private.is_composite(aten.neg.default)) == (True, False)
    assert private.argument_names(aten.mm.default) == ["self", "mat2"]
    assert (private.mutates(aten.add_.Tensor), private.mutates(aten.add.Tensor)) == (True, False)


def test_autocast_can_be_excluded_and_a_kernel_replaced_and_restored():
    x = torch.ones(2, 2)
    with torch.autocast("cpu"), private.cpu_autocast_excluded():
        assert (x @ x).dtype == torch.float32
    library = torch.library.Library("aten", "IMPL")

    library.impl("sinc", lambda value: value * 2, "AutocastCPU")
    with torch.autocast("cpu"):
        replaced = x.sinc().sum().item()
        private.unregister(library)
        assert (replaced, (x * 0).sinc().sum().item()) == (8, 4)


def test_a_dispatch_mode_can_tie_a_backward_op_to_its_forward_op():
    seen = {}

    class Mode(private.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            node = private.running_node()
            seen[op] = private.node_number(node) if node else private.latest_node_number()
            return op(*args, **(kwargs or {}))

    x = torch.ones(1, requires_grad=True)
    with Mode():
        x.sigmoid().backward()
        with private.without_modes():
            x.cos()
    assert seen[aten.sigmoid.default] == seen[aten.sigmoid_backward.default]
    assert aten.cos.default not in seen


def test_tensors_count_their_changes_and_change_in_bulk():
    x = torch.ones(2)
    before = private.version(x)
    private.copy_all([x], [torch.full((2,), 3.0)])
    private.multiply_all([x], torch.tensor(2.0))
    assert x.tolist() == [6, 6]
    assert private.version(x) > before


def test_a_modules_own_tables_are_live():
    norm = nn.BatchNorm1d(2)
    assert private.own_parameters(norm)["weight"] is norm.weight
    assert private.own_buffers(norm)["running_var"] is norm.running_var
    assert list(private.children(nn.Sequential(norm, norm))) == ["0", "1"]


def test_compiled_modules_are_recognised_and_the_recompile_limit_moves():
    layer = nn.Linear(2, 2)
    assert private.compiled_original(torch.compile(layer)) is layer
    assert not private.is_compiled_in_place(layer)
    layer.compile()
    assert private.is_compiled_in_place(layer)
    before = torch._dynamo.config.recompile_limit
    private.allow_recompiles(1)
    assert torch._dynamo.config.recompile_limit == before + 1
    private.allow_recompiles(-1)


def test_gradscaler_still_has_the_methods_that_our_scaler_overrides():
    stock = torch.amp.GradScaler
    assert list(inspect.signature(stock._unscale_grads_).parameters)[1:] == [
        "optimizer",
        "inv_scale",
        "found_inf",
        "allow_fp16",
    ]
    assert list(inspect.signature(stock._maybe_opt_step).parameters)[1:3] == ["optimizer", "optimizer_state"]


def test_transforms_and_higher_order_ops_are_recognised():
    x, seen = torch.ones(3, 2), []

    def look(row):
        seen.extend([private.is_transformed(row), private.untransformed(row).shape])
        return row

    torch.func.vmap(look)(x)
    assert (seen, private.is_transformed(x)) == ([True, (3, 2)], False)
    assert (private.is_operator(aten.mm.default), private.is_operator(torch.ops.higher_order.cond)) == (True, False)


def test_a_node_knows_its_custom_backward():
    class Twice(torch.autograd.Function):
        forward = backward = staticmethod(lambda ctx, x: 2 * x)

    x = torch.ones(1, requires_grad=True)
    assert private.custom_backward(Twice.apply(x).grad_fn) is Twice.backward
    assert private.custom_backward(x.sin().grad_fn) is None


def test_a_backward_pass_knows_its_kind_and_a_node_whether_it_runs_users_code():
    x, kinds = torch.ones(2, requires_grad=True), []
    y = x.sin().sum()
    y.register_hook(lambda _: kinds.append(private.is_whole_backward()))
    torch.autograd.grad(y, x, retain_graph=True)
    y.backward()
    assert kinds == [False, True]
    assert not private.runs_users_code((x + 1).grad_fn)
    assert private.runs_users_code(x.sin().grad_fn) != hasattr(torch._C._autograd.SavedTensor, "unpack_hook")


def test_a_checkpointed_node_is_known_to_run_users_code():
    x = torch.ones(2, requires_grad=True)
    assert private.runs_users_code(torch.utils.checkpoint.checkpoint(torch.sin, x, use_reentrant=False).grad_fn)


def test_hooks_and_replicas_are_found():
    layer = nn.Linear(2, 2)
    layer.register_forward_hook(print)
    assert [hook for table in private.hook_tables(layer) for hook in table.values()] == [print]
    assert (private.is_replica(layer), private.is_replica(layer._replicate_for_data_parallel())) == (False, True)
    assert (private.running_ddp(), private.is_transforming()) == (None, False)


def test_a_mode_can_be_set_aside_from_beneath_another_and_keeps_its_place():
    seen = []

    class Mode(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(self)
            return func(*args, **kwargs or {})

    with Mode() as lower, Mode() as upper:
        with private.set_aside(lower):
            torch.ones(1)
        torch.ones(1)
    assert seen == [upper, upper, lower]


def test_a_mode_is_placed_beneath_the_scripts_own_and_can_switch_autocast_off():
    class Mode(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            with private.autocast_excluded():
                return func(*args, **kwargs or {})

    mode, x = Mode(), torch.ones(2, 2)
    with torch.device("cpu"):
        private.place_mode(mode, True)
    with torch.autocast("cpu", torch.bfloat16):
        inside = x @ x
        private.place_mode(mode, False)
        assert (inside.dtype, (x @ x).dtype) == (torch.float32, torch.bfloat16)


def test_only_torchs_own_nodes_are_known_to_be_repeatable():
    layer, x = nn.Linear(2, 2), torch.ones(2, requires_grad=True)
    layer.register_full_backward_hook(print)
    results = (x.sin(), layer(x), torch.utils.checkpoint.checkpoint(torch.sin, x, use_reentrant=True))
    assert [private.is_repeatable(result.grad_fn) for result in results] == [True, True, False]
