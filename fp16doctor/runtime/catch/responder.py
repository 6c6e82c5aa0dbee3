"""Does what the user asked for about a fault: promotes, logs or raises."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from fp16doctor.diagnosis import catch_reasons
from fp16doctor.errors import TrainingFault
from fp16doctor.records.profile import Site
from fp16doctor.runtime.catch.faults import Fault
from fp16doctor.runtime.catch.promotion import Promotion, candidates, is_affordable, promote
from fp16doctor.runtime.enforcement import Enforcement
from fp16doctor.torch_support import private

log = logging.getLogger("fp16doctor")


@dataclass(frozen=True)
class Policy:
    """What `apply` was asked to do about a fault. `action` is "promote", "warn" or "raise"."""

    action: str
    patience: int
    on_promote: Callable[[Promotion], None] | None


class Responder:
    """Applies a Policy to faults. Each fault that it cannot cure is logged only once."""

    def __init__(self, enforcement: Enforcement, policy: Policy) -> None:
        self._enforcement, self._policy = enforcement, policy
        self._reported: set[tuple[Site, bool]] = set()
        self._has_reported_own_error = False
        self._extra_recompiles = 0

    def respond(self, step: int, faults: Iterable[Fault], promotions: list[Promotion]) -> bool:
        """Promote what can be cured, adding it to `promotions`, and report the rest. Returns whether anything was."""
        promoted: set[str | None] = set()
        for fault in faults:
            if self._policy.action == "raise":
                raise TrainingFault(f"Step {step}: {fault}.")
            if fault.site.module in promoted:
                continue
            options = candidates(self._enforcement, fault) if fault.curable and self._policy.action == "promote" else []
            if options and (fault.raises or is_affordable(self._enforcement, promotions, options[0])):
                promotions.append(Promotion(step, options[0], f"{fault.site.op or 'backward'}: {fault.reason}"))
                self._promote(promotions[-1], fault)
                promoted |= {options[0], fault.site.module}
            elif (fault.site, fault.curable) not in self._reported:
                self._reported.add((fault.site, fault.curable))
                limit = " Half the model is FP32 already, so no more is promoted." if options else ""
                log.warning("step %d: %s.%s", step, fault, limit)
        return bool(promoted)

    def report_own_error(self, error: Exception) -> None:
        """Log an error inside catch, if it is the first."""
        if not self._has_reported_own_error:
            self._has_reported_own_error = True
            log.warning(catch_reasons.OWN_ERROR, repr(error))

    def remove(self) -> None:
        """Give Dynamo its own limit on recompiles back."""
        if self._extra_recompiles:
            private.allow_recompiles(-self._extra_recompiles)
        self._extra_recompiles = 0

    def _promote(self, promotion: Promotion, fault: Fault) -> None:
        promote(self._enforcement, promotion)
        # Past its limit, Dynamo would quietly leave the model uncompiled.
        private.allow_recompiles(1)
        self._extra_recompiles += 1
        log.warning("step %d: %s now runs in FP32. %s.", promotion.step, Site(module=promotion.module), fault)
        if self._policy.on_promote is not None:
            self._policy.on_promote(promotion)
