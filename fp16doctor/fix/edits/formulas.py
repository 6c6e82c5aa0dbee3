"""Edits that change how a value is worked out, so that it fits in FP16."""

import functools
import math
from collections.abc import Iterator

import libcst as cst

from fp16doctor.fix.change import Change, atom, bare, expression, fitted, with_keyword
from fp16doctor.fix.code import Code, called_name, is_simple, walk
from fp16doctor.fix.edits.candidate import Candidate, Effect, Fault
from fp16doctor.fix.edits.narrowing import halves_at_hand
from fp16doctor.formats import FP16
from fp16doctor.records.observation import Kind

# The eps values to try. The smallest changes the FP32 result least, and the largest survives in FP16 beside 1.
_EPSILONS = ("1e-6", "1e-4", "1e-3")
_DEFAULT_EPS = {"normalize": 1e-12, "cosine_similarity": 1e-8}
_OF_LOGITS = {"softmax": "log_softmax", "sigmoid": "logsigmoid"}


def scale_first(fault: Fault) -> Iterator[Candidate]:
    """Move a constant factor before a product: `q @ k / n` becomes `(q / n) @ k`, also across lines."""
    code = fault.code
    for product in filter(code.is_product, fault.targets):
        names = (one for one in code.within(fault.scope, cst.Name) if code.definition(one) is product)
        reads = [one for one in names if not isinstance(code.parent(one), cst.AssignTarget)]
        value, operands = reads[0] if len(reads) == 1 else product, code.tensors(product)
        # A layer or a third operand may bring a bias, which the moved factor would miss.
        if len(operands) != 2 or code.callee_is(product, Kind.LAYER):
            continue
        # A factor that is applied only under a condition must stay under it.
        is_in_the_same_block = code.parent(code.statement(value)) is code.parent(code.statement(product))
        if is_in_the_same_block and (scaling := _scaling_of(code, value)) is not None:
            yield _with_factor_moved(code, value, *scaling, operands[0])


def _scaling_of(code: Code, value: cst.BaseExpression) -> tuple[cst.BaseBinaryOp, cst.BaseExpression] | None:
    """The operator and the number with which a value is multiplied or divided right where it stands, if it is."""
    match code.parent(value):
        case cst.BinaryOperation(left, cst.Multiply() | cst.Divide() as operator, factor) if left is value:
            pass
        case cst.BinaryOperation(factor, cst.Multiply() as operator):
            pass
        case cst.AugAssign(target, cst.MultiplyAssign() | cst.DivideAssign() as update, factor) if target is value:
            operator = cst.Divide() if isinstance(update, cst.DivideAssign) else cst.Multiply()
        case _:
            return None
    return None if code.number(factor) is None or not code.is_alone(value) else (operator, factor)


def _with_factor_moved(
    code: Code,
    value: cst.BaseExpression,
    operator: cst.BaseBinaryOp,
    factor: cst.BaseExpression,
    to: cst.BaseExpression,
) -> Candidate:
    """Scale the operand `to` in place of `value`. A statement that only scaled its own variable is removed."""

    def scaled(new: cst.BaseExpression) -> cst.BaseExpression:
        is_tight = isinstance(factor, cst.BaseNumber) or isinstance(getattr(factor, "operator", None), cst.Power)
        result = cst.BinaryOperation(atom(new), operator, factor if is_tight else atom(factor))
        return result if isinstance(code.parent(to), cst.Arg) else atom(result)

    change, scaling = Change(code), code.parent(value)
    change.rewrite(to, scaled)
    targets = [code.text(one.target) for one in getattr(code.parent(scaling), "targets", ())]
    if isinstance(scaling, cst.BinaryOperation) and targets != [code.text(value)]:
        change.rewrite(scaling, lambda new: fitted(code, scaling, new.left if scaling.left is value else new.right))
    else:
        change.remove(scaling)
    return Candidate(change, "Scale an operand before the product, which then fits in FP16.")


def raise_eps(fault: Fault) -> Iterator[Candidate]:
    """Raise the small constants on the line.

    A literal is replaced, a variable becomes `max(variable, eps)`, and a default is overridden with `eps=`.
    """
    code = fault.code
    for eps in _EPSILONS:
        change, small = Change(code), []
        for node in (one for one in _numbers(fault) if not _is_a_coefficient(code, one)):
            if 0 < (value := code.number(node) or 0) < float(eps) and (isinstance(node, cst.Float) or is_simple(node)):
                literal = next((one for one in (node, code.definition(node)) if isinstance(one, cst.Float)), None)
                text = eps if literal is not None else f"max({code.text(node)}, {eps})"
                change.rewrite(literal or node, lambda _, text=text: expression(text))  # type: ignore[misc]
                small.append(value)
        for call in _with_default_eps(fault):
            change.rewrite(call, functools.partial(with_keyword, name="eps", value=eps))
            small.append(_DEFAULT_EPS[called_name(call)])
        if small:
            yield Candidate(
                change, f"Raise the eps from {small[0]:g} to {eps}, which FP16 can hold.", Effect.CHANGES_FP32
            )


def _with_default_eps(fault: Fault) -> Iterator[cst.Call]:
    """The calls on the fault's line that leave a torch function's eps, its fourth argument, at the default."""
    for call in fault.here([one for name in _DEFAULT_EPS for one in fault.calls(name)]):
        is_given = len(call.args) > 3 or any(one.keyword and one.keyword.value == "eps" for one in call.args)
        if not is_given and not fault.code.is_opaque(call):
            yield call


def _is_a_coefficient(code: Code, number: cst.CSTNode) -> bool:
    """Whether it multiplies or divides a tensor, as the weight of a loss term does. However small, that is no eps."""
    parent = code.parent(number)
    if not isinstance(parent, cst.BinaryOperation) or not isinstance(parent.operator, (cst.Multiply, cst.Divide)):
        return False
    return bool(code.tensors(parent)) or _is_a_coefficient(code, parent)


def finfo_mask(fault: Fault) -> Iterator[Candidate]:
    """Replace a finite constant that is too large for FP16 with `torch.finfo(x.dtype).min` or `.max`."""
    code, change = fault.code, Change(fault.code)
    large = [one for one in _numbers(fault) if FP16.largest < abs(code.number(one) or 0) < math.inf]
    own = (one for target in fault.targets for one in code.tensors(target) if is_simple(one) and code.is_half(one))
    for like in [*own, *halves_at_hand(code, fault.statement)][:1]:
        for node in (one for one in large if code.parent(one) not in large):
            limit = f"torch.finfo({code.text(like)}.dtype).{'max' if (code.number(node) or 0) > 0 else 'min'}"
            change.rewrite(node, lambda _, limit=limit: expression(limit))  # type: ignore[misc]
        yield Candidate(change, "Take the mask's constant from the tensor's dtype.")


def _numbers(fault: Fault) -> list[cst.CSTNode]:
    """The Python numbers on the fault's line."""
    on_line = (one for one in walk(fault.statement) if fault.line in fault.code.lines(one))
    return [one for one in on_line if fault.code.number(one) is not None]


def use_logits(fault: Fault) -> Iterator[Candidate]:
    """Compute a BCE or a log from logits, where the sigmoid or softmax before it is in the same function."""
    code = fault.code
    for call in (one for one in fault.targets if isinstance(one, cst.Call) and code.tensors(one)):
        probability, change = code.tensors(call)[0], Change(code)
        squash = code.definition(probability) or probability
        if not isinstance(squash, cst.Call) or called_name(squash) not in _OF_LOGITS or not code.tensors(squash):
            continue
        logits = _logits_of(change, squash, is_in_place=squash is probability)
        if logits is not None and _takes_logits(change, call, squash, logits):
            yield Candidate(change, "Use the form that takes logits, so that no probability is rounded to 0 or 1.")


def _logits_of(change: Change, squash: cst.Call, is_in_place: bool) -> cst.BaseExpression | None:
    """An expression for the input of a sigmoid or softmax, valid where the probability is read. None if there is none.

    `is_in_place` means that the call stands right there. If it is on an earlier line, its input may first be assigned
    to a new variable.
    """
    code, logits = change.code, change.code.tensors(squash)[0]
    if is_in_place or (
        isinstance(logits, cst.Name) and code.stores(code.scope(logits), logits.value)[-1:] == [code.last_store(logits)]
    ):
        return bare(logits)
    return cst.Name(change.move_up(logits, "logits")) if code.can_move_up(logits) else None


def _takes_logits(change: Change, call: cst.Call, squash: cst.Call, logits: cst.BaseExpression) -> bool:
    """Rewrite the call to its form for logits. Returns False if it has none."""
    code, probability = change.code, change.code.tensors(call)[0]
    if called_name(call) == "log":
        others = [one for one in squash.args if one.value is not code.tensors(squash)[0]]
        function = expression(f"{code.functional()}.{_OF_LOGITS[called_name(squash)]}")
        change.rewrite(call, lambda _: cst.Call(function, [cst.Arg(logits), *others]))
        return True
    # A criterion may have other callers, which still pass probabilities, so it is left as it is.
    makers = [one for one in walk(code.module) if isinstance(one, cst.Call) and called_name(one) == "BCELoss"]
    is_plain_criterion = code.seen(call.func).type_name == "BCELoss" and makers and not any(one.args for one in makers)
    if called_name(squash) != "sigmoid" or not (is_plain_criterion or called_name(call) == "binary_cross_entropy"):
        return False
    change.rewrite(call.func, lambda _: expression(f"{code.functional()}.binary_cross_entropy_with_logits"))
    change.rewrite(probability, lambda _: logits)
    return True


def scale_gradient(fault: Fault) -> Iterator[Candidate]:
    """Multiply what a custom backward returns by its incoming gradient, which carries the loss scale."""
    code, function = fault.code, fault.scope
    if (
        not isinstance(function, cst.FunctionDef)
        or function.name.value != "backward"
        or len(function.params.params) != 2
    ):
        return
    change, given = Change(code), function.params.params[1].name
    for value in filter(None, (one.value for one in code.within(function, cst.Return))):
        for node in filter(code.is_float, code.operands(value) if isinstance(value, cst.Tuple) else [value]):
            change.rewrite(node, lambda new: expression("{value} * {given}", value=atom(new), given=given))
    yield Candidate(change, "Multiply by the incoming gradient, which holds the loss scale.", Effect.CHANGES_FP32)
