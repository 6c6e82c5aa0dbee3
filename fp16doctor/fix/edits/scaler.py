"""Edits to where and how a GradScaler is made."""

from collections.abc import Iterator

import libcst as cst

from fp16doctor.fix.change import Change, statement, with_keyword
from fp16doctor.fix.code import Code, called_name, receiver, walk
from fp16doctor.fix.edits.candidate import Candidate, Fault
from fp16doctor.fix.edits.loop import loop_edit, scaler_in, send_through, step_through
from fp16doctor.records.fixing import Kind


def add_scaler(fault: Fault) -> Iterator[Candidate]:
    """For a loop whose backward pass and step are in one function."""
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
    """Make it before the loops around it, or else outside its function."""
    code, reason = fault.code, "Make the scaler once, so that it keeps the scale that it has found."
    for made in fault.here(_makers(code))[:1]:
        if (loop := _outermost_loop(code, made)) is not code.statement(made):
            change = Change(code)
            change.insert_before(loop, change.remove(made))
            yield loop_edit(change, reason)
        if isinstance(function := fault.scope, cst.FunctionDef) and isinstance(
            assigned := code.parent(made), cst.Assign
        ):
            change = Change(code)
            if _moved_out(change, function, assigned.targets[0].target, made):
                yield loop_edit(change, reason)


def _moved_out(change: Change, function: cst.FunctionDef, target: cst.BaseExpression, made: cst.Call) -> bool:
    """An attribute goes to the end of `__init__`, and a variable to the module. Gives whether there was a place."""
    code = change.code
    change.remove(made)
    if isinstance(target, cst.Attribute):
        inits = [
            one
            for one in code.parent(function).children
            if isinstance(one, cst.FunctionDef) and one.name.value == "__init__"
        ]
        for init in inits:
            change.insert_after(init.body.body[-1], _assignment(code, target, made, function))
        return bool(inits)
    if not isinstance(target, cst.Name) or code.stores(code.module, target.value):
        return False
    new = _assignment(code, target, made, function)
    top = next(one for one in code.lineage(function) if code.parent(one) is code.module)
    needed = (store for one in walk(new) if isinstance(one, cst.Name) for store in code.stores(code.module, one.value))
    last = max((top, *map(code.statement, needed)), key=code.order)
    (change.insert_before if last is top else change.insert_after)(last, new)
    return True


def _assignment(code: Code, target: cst.BaseExpression, made: cst.Call, function: cst.FunctionDef) -> cst.BaseStatement:
    """The scaler's assignment. An argument that is the function's own is replaced by what it was given, or left out."""
    calls = [one for one in code.expressions if isinstance(one, cst.Call) and called_name(one) == function.name.value]
    names = [one.name.value for one in function.params.params if one.name.value != "self"]
    given = {
        one.keyword.value if one.keyword else name: one.value
        for call in calls[:1]
        for name, one in zip(names, call.args, strict=False)
    }

    def is_at_hand(value: cst.BaseExpression) -> bool:
        read = (one for one in walk(value) if isinstance(one, cst.Name) and code.seen(one).kinds)
        allowed = "self" if isinstance(target, cst.Attribute) else None
        return all(
            one.value == allowed or code.scope(one) is code.module or not code.stores(code.scope(one), one.value)
            for one in read
        )

    values = [given.get(code.text(one.value), one.value) for one in made.args]
    args = (
        one.with_changes(value=value, comma=cst.MaybeSentinel.DEFAULT)
        for one, value in zip(made.args, values, strict=True)
    )
    kept = [one for one in args if is_at_hand(one.value)]
    new: cst.BaseStatement = statement("{target} = {made}", target=target, made=made.with_changes(args=kept))
    return new


def larger_scale(fault: Fault) -> Iterator[Candidate]:
    change, suggested = Change(fault.code), fault.finding.values.get("suggested")
    for made in _makers(fault.code)[:1] if suggested else ():
        power = int(suggested or 1).bit_length() - 1
        change.rewrite(made, lambda new, power=power: with_keyword(new, "init_scale", f"2.0**{power}"))  # type: ignore[misc]
        yield loop_edit(change, "Start the scaler at a scale at which the gradients do not flush.")


def _makers(code: Code) -> list[cst.Call]:
    calls = (one for one in code.expressions if isinstance(one, cst.Call))
    return [one for one in calls if code.is_a(one, Kind.SCALER) and "Scaler" in called_name(one)]


def _outermost_loop(code: Code, node: cst.CSTNode) -> cst.BaseStatement:
    """Of those around the node in its function. If there is none, the node's own statement."""
    scope = code.scope(node)
    loops = [one for one in code.lineage(node) if isinstance(one, (cst.For, cst.While)) and code.scope(one) is scope]
    return loops[-1] if loops else code.statement(node)
