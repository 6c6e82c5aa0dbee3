"""Edits that put a training loop's calls in the right order."""

import itertools
from collections.abc import Iterator

import libcst as cst

from fp16doctor.fix.change import Change, atom, bare, expression, statement, with_keyword
from fp16doctor.fix.code import Code, called_name, is_simple, receiver
from fp16doctor.fix.edits.candidate import Candidate, Effect, Fault
from fp16doctor.records.observation import Kind


def loop_edit(change: Change, reason: str) -> Candidate:
    return Candidate(change, reason, Effect.CHANGES_THE_LOOP)


def scaler_in(fault: Fault) -> str | None:
    """The source of the GradScaler that the fault's function uses, such as `self.scaler`. None if it uses none."""
    nodes = fault.code.expressions_in(fault.scope)
    return next((fault.code.text(one) for one in nodes if is_simple(one) and fault.code.is_a(one, Kind.SCALER)), None)


def send_through(change: Change, backward: cst.Call, scaler: str) -> None:
    """`loss.backward()` becomes `scaler.scale(loss).backward()`."""
    template = f"{scaler}.scale({{loss}})"
    change.rewrite(backward.func, lambda new: new.with_changes(value=expression(template, loss=bare(new.value))))


def step_through(change: Change, step: cst.Call, scaler: str) -> None:
    """`optimizer.step()` becomes `scaler.step(optimizer)`."""
    change.rewrite(step, lambda new: expression(f"{scaler}.step({{optimizer}})", optimizer=new.func.value))


def scale_loss(fault: Fault) -> Iterator[Candidate]:
    """Send a backward pass that bypasses the scaler through it."""
    scaler, change = scaler_in(fault), Change(fault.code)
    for backward in fault.here(fault.calls("backward")) if scaler else ():
        if called_name(receiver(backward) or backward) != "scale":
            send_through(change, backward, str(scaler))
            yield loop_edit(change, "Send this loss backward through the scaler, as the others are.")


def scaler_step(fault: Fault) -> Iterator[Candidate]:
    """Step the optimizer through the scaler, and add `update()` if the function has none."""
    scaler, change = scaler_in(fault), Change(fault.code)
    steps = [one for one in fault.calls("step", Kind.OPTIMIZER) if not one.args]
    if scaler is None or not steps:
        return
    for step in fault.here(steps) or steps:
        step_through(change, step, scaler)
    if not fault.calls("update", Kind.SCALER):
        change.insert_after(steps[-1], f"{scaler}.update()")
    yield loop_edit(change, "Step through the scaler, which unscales the gradients and skips a step that overflowed.")


def unscale_first(fault: Fault) -> Iterator[Candidate]:
    """Call `unscale_` before the fault's statement. Where gradients accumulate, also try moving both to the step."""
    code, reason = fault.code, "Unscale the gradients before they are used."
    steps = [
        one for one in fault.calls("step", Kind.SCALER) if one.args and code.order(one) > code.order(fault.statement)
    ]
    for step in steps[:2]:
        line = f"{code.text(receiver(step) or step)}.unscale_({code.text(step.args[0].value)})"
        existing = [one for one in fault.calls("unscale_", Kind.SCALER) if code.text(one) == line]
        if not all(map(code.is_alone, existing)):
            continue
        use = _beside(code, fault.statement, step)
        # The `if` and `for` statements that the step is under, and the use is not.
        around = list(itertools.takewhile(lambda one, use=use: one is not code.parent(use), code.lineage(step)))  # type: ignore[misc]
        if not fault.here(existing):
            change = Change(code)
            for unscale in existing:
                change.remove(unscale)
            change.insert_before(use, _under(statement(line), around))
            yield loop_edit(change, reason)
        # With an `else`, the use is needed on that path too.
        branches = [one for one in around if isinstance(one, cst.If)]
        if branches and not any(one.orelse for one in branches):
            yield _moved_to_step(code, line, use, step, existing)


def _under(new: cst.BaseStatement, around: list[cst.CSTNode]) -> cst.BaseStatement:
    """The statement nested in copies of each `if` and `for` in `around`, a list of ancestors from the inside out."""
    for inner, outer in itertools.pairwise(around):
        if isinstance(outer, (cst.If, cst.For)):
            new = outer.with_changes(body=cst.IndentedBlock([new]), orelse=None, leading_lines=[])
        if isinstance(outer, cst.If) and inner is outer.orelse:
            new = new.with_changes(test=expression("not {test}", test=atom(outer.test)))
    return new


def _moved_to_step(
    code: Code, line: str, use: cst.BaseStatement, step: cst.Call, existing: list[cst.Call]
) -> Candidate:
    """Put the `unscale_` call in `line` just before the step, followed by the statements that use the gradients."""
    change, block = Change(code), code.parent(use).body  # type: ignore[attr-defined]
    unscales = [code.statement(one) for one in existing]
    # If the fault is the call of `unscale_` itself, what uses the gradients comes after it.
    between = block[block.index(use) + 1 : block.index(_beside(code, step, use))]
    users = _gradient_users(code, between) if use in unscales else [use]
    for unscale in unscales:
        change.remove(unscale)
    for new in (line, *map(change.remove, users)):
        change.insert_before(step, new)
    return loop_edit(change, "Unscale and use the gradients once, when all of them have accumulated.")


def _gradient_users(code: Code, statements: list[cst.BaseStatement]) -> list[cst.BaseStatement]:
    """The statements that mention gradients or clipping, and those that use their results.

    One that is missed goes on to see scaled gradients, which the scan of the patch reports.
    """
    users, results = [], set[str]()
    for one in statements:
        names = {name.value for name in code.within(one, cst.Name)}
        if names & results or any("grad" in name.lower() or "clip" in name.lower() for name in names):
            users.append(one)
            results |= {name for name in names if code.stores(one, name)}
    return users


def _beside(code: Code, node: cst.CSTNode, other: cst.CSTNode) -> cst.BaseStatement:
    """The statement around `node` whose block also holds `other`, at any depth."""
    blocks = [one for one in code.lineage(other) if isinstance(one, (cst.IndentedBlock, cst.Module))]
    return next(one for one in code.lineage(node) if isinstance(one, cst.BaseStatement) and code.parent(one) in blocks)


def update_scaler(fault: Fault) -> Iterator[Candidate]:
    """Add the missing `scaler.update()`: before a jump that skips it, or else after the last step."""
    code, scaler, change = fault.code, scaler_in(fault), Change(fault.code)
    jumps = code.within(fault.statement, (cst.Continue, cst.Break, cst.Return))  # type: ignore[arg-type, var-annotated]
    steps = fault.calls("step", Kind.SCALER)
    if scaler and jumps and isinstance(fault.statement, cst.SimpleStatementLine):
        change.insert_before(fault.statement, f"{scaler}.update()")
    elif scaler and steps and not fault.calls("update", Kind.SCALER):
        change.insert_after(steps[-1], f"{scaler}.update()")
    yield loop_edit(change, "Call update() at the end of every step, so that the scaler can begin the next.")


def hold_schedule(fault: Fault) -> Iterator[Candidate]:
    """Step the scheduler only if `update()` did not lower the scale, which is the sign of a skipped step."""
    code, scaler, change = fault.code, scaler_in(fault), Change(fault.code)
    updates = [one for one in fault.calls("update", Kind.SCALER) if code.order(one) < code.order(fault.statement)]
    for update in updates[-1:] if code.is_alone(fault.statement) else ():
        name = change.new_name(update, "scale_before")
        change.insert_before(update, f"{name} = {scaler}.get_scale()")
        change.indent_under(fault.statement, f"if {scaler}.get_scale() >= {name}:")
        yield loop_edit(change, "Step the scheduler only if the scale did not fall, as it does after a skipped step.")


def fresh_casts(fault: Fault) -> Iterator[Candidate]:
    """Switch off autocast's weight cache in the block on the fault's line, or else clear it where weights change."""
    code, change = fault.code, Change(fault.code)
    if blocks := fault.here(fault.calls("autocast")):
        change.rewrite(blocks[0], lambda new: with_keyword(new, "cache_enabled", "False"))
    elif isinstance(fault.statement, cst.With):
        for step in (*fault.calls("step", Kind.OPTIMIZER), *fault.calls("step", Kind.SCALER)):
            if fault.statement in code.lineage(step):
                change.insert_after(step, "torch.clear_autocast_cache()")
    else:
        change.insert_after(fault.statement, "torch.clear_autocast_cache()")
    yield loop_edit(change, "Keep autocast from reusing the FP16 copies that it made before the weights changed.")


def no_nan_check(fault: Fault) -> Iterator[Candidate]:
    """Pass `check_nan=False` to anomaly detection, which would raise on the overflows that a scaler expects."""
    change = Change(fault.code)
    for call in fault.here([*fault.calls("set_detect_anomaly"), *fault.calls("detect_anomaly")]):
        change.rewrite(call, lambda new: with_keyword(new, "check_nan", "False"))
        yield loop_edit(change, "Let the scaler, and not anomaly detection, deal with a step that overflows.")
