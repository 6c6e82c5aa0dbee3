"""The search space. A switch is one module's own code, or the loss; a subtree is a set of them.

Modules go by the names that a map gives them. So an adapter layer is one switch, with the layer that it holds.
"""

from collections import Counter
from collections.abc import Iterable, Sequence

from torch import nn

from fp16doctor.errors import InputError, suggestion
from fp16doctor.records.precision_map import LOSS, PrecisionMap, default_loss
from fp16doctor.records.resolution import is_within, lineage, matches, modules_in_fp32
from fp16doctor.runtime.names import first_names, names_for

Switches = frozenset[str]

# Widening every activation of a model costs about as much as running a twentieth of its products in FP32.
_TRAFFIC_WEIGHT = 0.05


class SearchSpace:
    """A model's switches, with what each costs in FP32 and which of them the user has fixed.

    `called` names the modules in the order of the run. `flops` and `traffic`, the number of output values, are by
    module, with None for the loss code. `pinned` switches are always in FP32, and `forbidden` ones never.
    """

    def __init__(
        self,
        model: nn.Module,
        mode: str,
        called: Iterable[str],
        flops: Counter[str | None],
        traffic: Counter[str | None],
        dtype: str = "fp16",
    ) -> None:
        self.mode, self.dtype = mode, dtype
        self.named = names_for(model)
        self._model, self._names = model, first_names(self.named)
        # For each name, the outermost module that has it.
        self.modules: dict[str, nn.Module] = {}
        for module, name in self._names.items():
            self.modules.setdefault(name, module)
        self._with_own_weights = {
            name for module, name in self._names.items() if next(module.parameters(recurse=False), None) is not None
        }
        self.switches = (*called, LOSS)
        self._flops = {name: flops[_key(name)] / max(flops.total(), 1) for name in self.switches}
        self._traffic = {name: traffic[_key(name)] / max(traffic.total(), 1) for name in self.switches}
        self.pinned: Switches = frozenset({LOSS} if default_loss(mode) == "fp32" else ())
        self.forbidden: Switches = frozenset()
        self.kept_by_script: Switches = frozenset()

    def pin(self, keep_fp32: Sequence[str], keep_fp16: Sequence[str]) -> None:
        """Apply --keep-fp32 and --keep-fp16. As in a map, a module follows its nearest listed ancestor."""
        if both := set(keep_fp32) & set(keep_fp16):
            raise InputError(f"{min(both)!r} is to be kept in both FP32 and FP16.")
        known = [*self.named, *self._model.named_modules(remove_duplicate=False)]
        for pattern in (*keep_fp32, *keep_fp16):
            if pattern != LOSS and not any(matches(pattern, name) for name, _ in known):
                raise InputError(f"There is no module {pattern!r} to keep.{suggestion(pattern, self.modules)}")
        entries = dict.fromkeys(keep_fp32, "fp32") | dict.fromkeys(keep_fp16, "fp16")
        flipped = {name: "fp16" if wanted == "fp32" else "fp32" for name, wanted in entries.items()}
        self.forbidden = self._resolved_fp32(flipped)
        self.pinned = (self.pinned | self._resolved_fp32(entries)) - self.forbidden

    def pin_each(self, names: Sequence[str]) -> None:
        """Pin the modules that the script already runs in FP32. Their children stay free."""
        self.kept_by_script = frozenset(names).intersection(self.switches) - self.forbidden
        self.pinned |= self.kept_by_script

    @property
    def everything(self) -> Switches:
        """Every switch that may be in FP32."""
        return frozenset(self.switches) - self.forbidden

    def flop_share(self, chosen: Iterable[str]) -> float:
        return min(sum(self._flops[name] for name in sorted(chosen)), 1.0)

    def cost(self, chosen: Iterable[str]) -> float:
        """What the search minimises: the share of FLOPs in FP32, plus a little for the activations to widen."""
        return sum(self._flops[name] + _TRAFFIC_WEIGHT * self._traffic[name] for name in sorted(chosen))

    def own(self, module: str | None) -> str:
        """The switch that governs this module's code."""
        return LOSS if module is None else next((name for name in lineage(module) if name in self._flops), LOSS)

    def parent(self, switch: str) -> str:
        """The switch of the nearest called ancestor, or LOSS if there is none."""
        return self.own(switch.rpartition(".")[0]) if switch not in ("", LOSS) else LOSS

    def subtree(self, module: str) -> Switches:
        """The switches of the module and all inside it, or if none was called, the switch that governs it."""
        return frozenset(name for name in self.switches[:-1] if is_within(name, module)) or frozenset(
            {self.own(module)}
        )

    def with_weights(self, module: str) -> Switches:
        """The switches that govern the modules with parameters of their own, in `module` or below it."""
        return frozenset(self.own(name) for name in self._with_own_weights if is_within(name, module))

    def same_class(self, switch: str) -> Switches:
        """The switches of all modules of this one's class. For the loss or one of torch's classes, just itself."""
        if switch == LOSS or type(self.modules[switch]).__module__.startswith("torch."):
            return frozenset({switch})
        return frozenset(name for name in self.switches[:-1] if type(self.modules[name]) is type(self.modules[switch]))

    def to_map(self, chosen: Switches) -> PrecisionMap:
        """The map that runs `chosen` in FP32 with the fewest entries, each for a module that is called."""
        needs_fp16 = self._worth_fp16(chosen)
        entries: dict[str, str] = {}
        for name in (name for name in self.modules if name in self._flops):
            inherited = next((entries[owner] for owner in lineage(name) if owner in entries), "fp16")
            wanted = "fp32" if name in chosen else "fp16" if name in needs_fp16 else inherited
            if wanted != inherited:
                entries[name] = wanted
        # A shared module also inherits through its other names.
        entries |= dict.fromkeys(sorted(self._resolved_fp32(entries) & needs_fp16), "fp16")
        return PrecisionMap(self.mode, "fp32" if LOSS in chosen else "fp16", entries, dtype=self.dtype)

    def _worth_fp16(self, chosen: Switches) -> set[str]:
        """The modules that must stay in FP16 even under an FP32 parent, with their ancestors.

        A dropout or an activation has no weights and no FLOPs, so it gains nothing from an entry of its own.
        """
        costly = [
            name
            for name in self.switches[:-1]
            if self._flops[name] or name in self.forbidden or name in self._with_own_weights
        ]
        return {ancestor for name in costly if name not in chosen for ancestor in lineage(name)} - chosen

    def _resolved_fp32(self, entries: dict[str, str]) -> Switches:
        of_modules = {name: wanted for name, wanted in entries.items() if name != LOSS}
        in_fp32 = modules_in_fp32(of_modules, names_for(self._model, of_modules))
        fp32_modules = {self._names[module] for module in in_fp32 if module in self._names} & set(self.switches)
        return frozenset(fp32_modules | ({LOSS} if entries.get(LOSS) == "fp32" else set()))


def _key(switch: str) -> str | None:
    return None if switch == LOSS else switch
