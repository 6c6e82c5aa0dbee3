"""Edits to where and how a GradScaler is made."""

from collections.abc import Iterator

import libcst as cst

from fp16doctor.fix.change import Change, expression, statement, with_keyword
from fp16doctor.fix.code import Code, called_name, receiver, walk
from fp16doctor.fix.edits.candidate import Candidate, Fault
from fp16doctor.fix.edits.loop import loop_edit, scaler_in, send_through, step_through
from fp16doctor.records.observation import Kind


def add_scaler(fault: Fault) -> Iterator[Candidate]:
    """Add a GradScaler to a loop that has none, if its backward pass and its step are in one function."""
    code, change = fault.code, Change(fault.code)
    backwards, steps = fault.calls("backward"), [one for one in fault.calls("step", Kind.OPTIMIZER) if not one.args]
    if not backwards or not steps or scaler_in(fault):
        return
    scaler = change.new_name(steps[0], "scaler")
    devices = (one.args[0].value for one in fault.calls("autocast") if one.args)
    device = next(
        (code.text(one) for one in devices if code.seen(one).type_name == "str" or isinstance(one, cst.SimpleString)),
        "",
    )
    change.insert_before(_outermost_loop(code, backwards[0]), f"{scaler} = torch.amp.GradScaler({device})")
    for backward in backwards:
        send_through(change, backward, scaler)
    for clip in (*fault.calls("clip_grad_norm_"), *fault.calls("clip_grad_value_")):
        for step in [one for one in steps if code.order(one) > code.order(clip)][:1]:
            change.insert_before(clip, f"{scaler}.unscale_({code.text(receiver(step) or step)})")
    for step in steps:
        step_through(change, step, scaler)
    change.insert_after(steps[-1], f"{scaler}.update()")
    yield loop_edit(change, "Scale the loss with a GradScaler, so that small gradients do not flush to zero.")


def one_scaler(fault: Fault) -> Iterator[Candidate]:
    """Create the scaler only once: before the loops around it, or else outside its function."""
    code, reason = fault.code, "Make the scaler once, so that it keeps the scale that it has found."
    for made in [one for one in fault.here(_makers(code)) if _is_only_assigned(code, one)][:1]:
        if (loop := _outermost_loop(code, made)) is not code.statement(made):
            change = Change(code)
            change.insert_before(loop, change.remove(made))
            yield loop_edit(change, reason)
        if isinstance(function := fault.scope, cst.FunctionDef) and isinstance(
            assigned := code.parent(made), cst.Assign
        ):
            change, target = Change(code), assigned.targets[0].target
            is_moved = _moved_out(change, function, target, made)
            yield loop_edit(change if is_moved else _kept_between_calls(code, function, target, made), reason)


def _is_only_assigned(code: Code, made: cst.Call) -> bool:
    """Whether its statement does nothing but assign the scaler. Other work would be moved out of the loop with it."""
    holder = next(one for one in code.lineage(code.parent(made)) if not isinstance(one, cst.IfExp))
    return isinstance(holder, (cst.Assign, cst.AnnAssign)) and code.is_alone(made)


def _moved_out(change: Change, function: cst.FunctionDef, target: cst.BaseExpression, made: cst.Call) -> bool:
    """Create the scaler at module level, if its arguments can be evaluated there. Returns whether they can."""
    code, call = change.code, _with_callers_arguments(change.code, made, function)
    read = [one for one in walk(call) if isinstance(one, cst.Name) and code.seen(one).kinds]
    is_local = any(code.scope(one) is not code.module and code.stores(code.scope(one), one.value) for one in read)
    if is_local or not isinstance(target, cst.Name) or code.stores(code.module, target.value):
        return False
    top = next(one for one in code.lineage(function) if code.parent(one) is code.module)
    last = max(
        (top, *(code.statement(store) for one in read for store in code.stores(code.module, one.value))), key=code.order
    )
    change.remove(made)
    (change.insert_before if last is top else change.insert_after)(
        last, statement("{name} = {call}", name=target, call=call)
    )
    return True


def _with_callers_arguments(code: Code, made: cst.Call, function: cst.FunctionDef) -> cst.Call:
    """The scaler's constructor call, with each parameter of `function` replaced by what its only caller passes."""
    calls = [one for one in code.expressions if isinstance(one, cst.Call) and called_name(one) == function.name.value]
    names = [one.name.value for one in function.params.params if one.name.value != "self"]
    pairs = zip(names, calls[0].args, strict=False) if len(calls) == 1 else ()
    given = {one.keyword.value if one.keyword else name: one.value for name, one in pairs}
    return made.with_changes(
        args=[one.with_changes(value=given.get(code.text(one.value), one.value)) for one in made.args]
    )


def _kept_between_calls(code: Code, function: cst.FunctionDef, target: cst.BaseExpression, made: cst.Call) -> Change:
    """Create the scaler on the first call only, and keep it as an attribute of `self` or of the function."""
    change, is_method = Change(code), any(one.name.value == "self" for one in function.params.params[:1])
    owner, name = "self" if is_method else function.name.value, "grad_scaler"
    if isinstance(target, cst.Attribute):
        owner, name = code.text(target.value), target.attr.value
    else:
        change.rewrite(target, lambda _: expression(f"{owner}.{name}"))
        change.insert_after(made, f"{code.text(target)} = {owner}.{name}")
    change.indent_under(made, f'if getattr({owner}, "{name}", None) is None:')
    return change


def larger_scale(fault: Fault) -> Iterator[Candidate]:
    """Set `init_scale` to the scale that the finding suggests, rounded down to a power of two."""
    if (suggested := fault.finding.values.get("suggested")) and (makers := _makers(fault.code)):
        change, power = Change(fault.code), int(suggested).bit_length() - 1
        change.rewrite(makers[0], lambda new: with_keyword(new, "init_scale", f"2.0**{power}"))
        yield loop_edit(change, "Start the scaler at a scale at which the gradients do not flush.")


def _makers(code: Code) -> list[cst.Call]:
    """The calls in the file that construct a GradScaler."""
    calls = (one for one in code.expressions if isinstance(one, cst.Call))
    return [one for one in calls if code.is_a(one, Kind.SCALER) and "Scaler" in called_name(one)]


def _outermost_loop(code: Code, node: cst.CSTNode) -> cst.BaseStatement:
    """The outermost loop around the node within its function, or else the node's own statement."""
    scope = code.scope(node)
    loops = [one for one in code.lineage(node) if isinstance(one, (cst.For, cst.While)) and code.scope(one) is scope]
    return loops[-1] if loops else code.statement(node)
