"""Ties a model to the Precision that governs it, and its deep copies to that one's map."""

import weakref
from typing import Any

from torch import nn

from fp16doctor.identity import IdentityDict
from fp16doctor.runtime import roles
from fp16doctor.runtime.enforcement import Enforcement

KEY = "_fp16doctor_anchor"


class Anchor:
    """An attribute of the model, so that a later `apply` finds the earlier one even if its result was dropped.

    A deep copy of the model, such as an EMA, follows the map as catch changes it. A pickle holds None in its place.
    """

    def __init__(self, precision: Any, enforcement: Enforcement) -> None:
        self.precision, self._enforcement = precision, enforcement
        self._copies: list[tuple[weakref.ref[nn.Module], IdentityDict[nn.Module, weakref.ref[nn.Module]]]] = []

    def update_copies(self) -> None:
        """Give each copy's modules the roles that their originals have now."""
        # A copy that has been given a map of its own follows that one.
        self._copies = [(root, twins) for root, twins in self._copies if (copy := root()) is not None and not of(copy)]
        for _, twins in self._copies:
            for module, twin in twins.items():
                if (copy := twin()) is not None:
                    roles.assign(copy, roles.role_of(module))

    def name_in_copy(self, module: nn.Module) -> str | None:
        """If this module belongs to a copy that follows the map, the name of its original."""
        originals = (original for _, twins in self._copies for original, twin in twins.items() if twin() is module)
        return next((self._enforcement.names[original] for original in originals), None)

    def __deepcopy__(self, memo: dict[int, Any]) -> None:
        modules = [module for module in self._enforcement.names if id(module) in memo]
        twins = IdentityDict((module, weakref.ref(memo[id(module)])) for module in modules)
        owner = next((module for module in modules if of(module) is self), None)
        if owner is not None:
            self.update_copies()
            self._copies.append((twins[owner], twins))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


def of(model: nn.Module) -> Anchor | None:
    """The model's anchor, if a Precision governs it."""
    return vars(model).get(KEY)
