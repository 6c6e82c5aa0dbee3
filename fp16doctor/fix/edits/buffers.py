"""Lets a region read a constant buffer from an FP32 copy, since `.half()` rounds the buffer itself for good."""

import libcst as cst

from fp16doctor.fix.change import expression
from fp16doctor.fix.code import Code, called_name, walk
from fp16doctor.fix.edits.region import Region, is_cast
from fp16doctor.records.observation import Kind

# A buffer that starts as one of these is a placeholder, for statistics or for what a checkpoint holds.
_BLANKS = ("zeros", "ones", "empty", "full", "rand")


def read_fp32_copies(region: Region, scope: cst.CSTNode) -> bool:
    """Replace each 16-bit buffer that the method uses in FP32 with a copy. Returns whether there is any.

    The copy is a plain attribute, which `.half()` leaves alone and which is in no checkpoint. It does not follow the
    module to a device either, so each read moves it.
    """
    code, change, copied = region.code, region.change, set()
    for read in code.within(scope, cst.Attribute):
        if not (code.is_half(read) and _is_used_in_fp32(region, read) and (registration := _registration(code, read))):
            continue
        buffer = code.text(read)
        change.rewrite(read, lambda _, buffer=buffer: expression(f"{buffer}_fp32.to({buffer}.device)"), is_first=True)  # type: ignore[misc]
        if buffer not in copied:
            copied.add(buffer)
            change.insert_after(registration, f"{buffer}_fp32 = {buffer}.clone()  # .half() rounds only the buffer")
    return bool(copied)


def _is_used_in_fp32(region: Region, node: cst.CSTNode) -> bool:
    """Whether its values go into FP32 before they meet a 16-bit tensor, so that a wider dtype changes no other."""
    code = region.code
    user = next((one for one in code.lineage(node) if code.is_float(one) and node in code.tensors(one)), None)
    if node in region.widened:
        return True
    if user is None or is_cast(code, user):
        return False
    if user in region.nodes or code.is_a(user, Kind.FLOAT):
        return True
    return len(code.tensors(user)) == 1 and not code.is_product(user) and _is_used_in_fp32(region, user)


def _registration(code: Code, read: cst.Attribute) -> cst.Call | None:
    """The call that registers `self.name` as a buffer. None if it may not be constant, or has a copy already."""
    owner = next((one for one in code.lineage(read) if isinstance(one, cst.ClassDef)), None)
    if owner is None or code.text(read.value) != "self" or f"{code.text(read)}_fp32" in code.text(owner):
        return None
    calls = (one for one in walk(owner) if isinstance(one, cst.Call) and called_name(one) == "register_buffer")
    named = [one for one in calls if one.args and getattr(one.args[0].value, "raw_value", None) == read.attr.value]
    uses = (one for one in walk(owner) if one.deep_equals(read))
    is_constant = len(named) == 1 and not _starts_blank(code, named[0]) and not any(_is_set(code, one) for one in uses)
    return named[0] if is_constant and code.is_alone(named[0]) else None


def _starts_blank(code: Code, registration: cst.Call) -> bool:
    parts = (part for one in walk(registration) for part in walk(code.definition(one) or one))
    return any(called_name(one).startswith(_BLANKS) for one in parts)


def _is_set(code: Code, node: cst.CSTNode) -> bool:
    """Whether this use assigns to the tensor or to a part of it, or calls one of its in-place methods."""
    parent = code.parent(node)
    if isinstance(parent, (cst.Attribute, cst.Subscript)) and parent.value is node:
        return called_name(code.parent(parent)).endswith("_") or _is_set(code, parent)
    return getattr(parent, "target", None) is node
