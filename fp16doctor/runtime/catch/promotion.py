"""Moves a module's own code, or the loss code, to FP32."""

import dataclasses
from collections import Counter
from dataclasses import dataclass

from fp16doctor.identity import IdentitySet
from fp16doctor.records.precision_map import LOSS
from fp16doctor.runtime.catch.faults import Fault
from fp16doctor.runtime.enforcement import Enforcement
from fp16doctor.runtime.names import weighted_children

# With more of the weights than this in FP32, the run is diverging or FP16 is the wrong choice.
_MOST_PROMOTED = 0.5
# How the reason for a promotion begins in a map. A resumed run knows promotions by it.
_CAUGHT = "caught at step"


@dataclass(frozen=True)
class Promotion:
    """A module, or the loss code, that catch has moved to FP32."""

    step: int
    # None for the loss code.
    module: str | None
    reason: str


def was_caught(reason: str) -> bool:
    """Whether an entry with this reason comes from a promotion."""
    return reason.startswith(_CAUGHT)


def candidates(enforcement: Enforcement, fault: Fault) -> list[str | None]:
    """The parts that had a hand in the fault and are still FP16, likeliest first."""
    in_fp16 = {name for module, name in enforcement.names.items() if module not in enforcement.fp32_modules}
    fp32_modules: set[str | None] = {name for _, name in enforcement.names.items() if name not in in_fp16}
    if enforcement.map.loss == "fp32":
        fp32_modules.add(None)
    return [site.module for site in (fault.site, *fault.related) if site.module not in fp32_modules]


def is_affordable(enforcement: Enforcement, earlier: list[Promotion], name: str | None) -> bool:
    """Whether enough of the weights stay in FP16 after this promotion. The first is always allowed."""
    promoted = {name, *(promotion.module for promotion in earlier)}
    sizes = Counter[str]()
    for module, module_name in enforcement.names.items():
        sizes[module_name] += sum(weight.numel() for weight in module.parameters(recurse=False))
    taken = sum(size for module_name, size in sizes.items() if module_name in promoted)
    return not earlier or taken <= _MOST_PROMOTED * sum(sizes.values())


def promote(enforcement: Enforcement, promotion: Promotion) -> None:
    """Change the map in force. The module's children that have weights stay in FP16."""
    old, name = enforcement.map, promotion.module
    reasons = old.reasons | {LOSS if name is None else name: f"{_CAUGHT} {promotion.step}: {promotion.reason}"}
    if name is None:
        enforcement.change(dataclasses.replace(old, loss="fp32", reasons=reasons))
    else:
        owners = IdentitySet(
            module for alias, module in enforcement.named if name in (alias, enforcement.names.get(module))
        )
        children = [child for module in owners for child in weighted_children(module) if child not in owners]
        children = [child for child in children if child in enforcement.names]
        pins = {enforcement.names[child]: "fp16" for child in children if child not in enforcement.fp32_modules}
        # A shared module may be listed under another of its names.
        aliases = {alias: "fp32" for alias, module in enforcement.named if module in owners and alias in old.modules}
        modules = old.modules | pins | aliases | {name: "fp32"}
        enforcement.change(dataclasses.replace(old, modules=modules, reasons=reasons))
