"""Records the discrete choices of one run, and makes another run repeat them.

Rounding can flip a match, a top-k or a sample to one that is just as good. The gradients then differ entirely, and
nothing is wrong. With FP32's choices replayed, what still differs is FP16's arithmetic.
"""

import contextlib
import functools
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp16doctor.formats import HALF
from fp16doctor.loop import points
from fp16doctor.recording.ops import OpInfo, OpRecorder, float_inputs
from fp16doctor.recording.tracker import ModuleTracker
from fp16doctor.records.facts import ChangedChoice
from fp16doctor.records.profile import Site
from fp16doctor.torch_support import private
from fp16doctor.torch_support.private import Op
from fp16doctor.torch_support.tensors import has_values

# They give indices into their input, along `dim`.
_SELECTIONS = frozenset({"argmax", "argmin", "max", "min", "topk", "sort", "kthvalue", "median"})
_COMPARISONS = frozenset({"eq", "ne", "lt", "le", "gt", "ge", "bucketize", "searchsorted"})
# How `amax` finds its maxima again, and on which side of its kink `abs` was. A clamp's masks are no choices.
_IN_BACKWARD = ("eq", "sgn")
_DRAWS = (torch.ops.aten.multinomial.default, torch.ops.aten.bernoulli.default)


class Choice(NamedTuple):
    """What an op chose from an input of this shape. For a selection, `scores` are the input's values there."""

    shape: tuple[int, ...]
    result: Tensor
    scores: Tensor | None = None


# By site, by whether it was in the backward pass, and by how many came before it there.
Choices = dict[tuple[Site, bool, int], Choice]


class ChoiceScript(NamedTuple):
    """The choices to replay, but for those at the `free` sites. Scores that leave torch must be within `tolerance`."""

    choices: Choices
    tolerance: float
    free: frozenset[Site] = frozenset()


class _ChoiceMode(OpRecorder):
    """Finds the discrete ops, and hands each to `selected`, `decided` or `leaving`."""

    def __init__(self, tracker: ModuleTracker) -> None:
        super().__init__(tracker, equal_draws=False)
        self._seen: Counter[tuple[Site, bool]] = Counter()
        self._patches = contextlib.ExitStack()

    def __enter__(self) -> Any:
        for name, point in points.LEAVING_TORCH.items():
            self._patches.enter_context(point.around(functools.partial(self._exit_torch, name)))
        return super().__enter__()  # type: ignore[no-untyped-call]

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)  # type: ignore[no-untyped-call]
        self._patches.close()

    def wants(self, op: Op, info: OpInfo) -> bool:
        if self.phase == "backward" and not self.recomputing:
            return info.name in _IN_BACKWARD and not info.mutates
        is_custom = op.namespace != "aten"
        return not info.mutates and (info.name in _SELECTIONS | _COMPARISONS or op in _DRAWS or is_custom)

    def record(self, op: Op, info: OpInfo, args: Any, kwargs: dict[str, Any]) -> Any:
        result = op(*args, **kwargs)
        chosen = result[-1] if isinstance(result, tuple) and info.name in _SELECTIONS else result
        inputs = float_inputs(args, kwargs)
        is_discrete = isinstance(chosen, Tensor) and (
            not chosen.is_floating_point() or op in _DRAWS or info.name == "sgn"
        )
        if not inputs or not is_discrete:
            return result
        with private.without_modes():
            if op.namespace != "aten":
                # A library's own autocast kernel may call it from another line than the FP32 run does.
                return self.decided(self._key(info.name, by_line=False), inputs[0], result, False)
            if info.name not in _SELECTIONS:
                return self.decided(self._key(info.name), inputs[0], result, op not in _DRAWS)
            if inputs[0].numel() > 1:
                given = dict(zip(private.argument_names(op), args, strict=False)) | kwargs
                dim = given.get("dim", None if info.name.startswith("arg") else -1)
                scores = inputs[0].reshape(-1) if dim is None else inputs[0]
                # Views, so that writing to them changes the op's results.
                results = (_lined_up(tensor, scores, dim) for tensor in ((result,) if result is chosen else result))
                self.selected(self._key(info.name), scores.movedim(dim or 0, -1), *reversed(list(results)))
        return result

    def selected(self, key: Any, scores: Tensor, indices: Tensor, values: Tensor | None = None) -> None:
        """Handle an op that chose `indices` along the last dimension of `scores`, and returned `values` if any."""
        raise NotImplementedError

    def decided(self, key: Any, scores: Tensor, result: Tensor, is_comparison: bool) -> Tensor:
        """Handle a comparison, a draw or a library's own op that gave `result`. Gives the result to go on with."""
        raise NotImplementedError

    def leaving(self, key: Any, scores: Tensor) -> Tensor:
        """Handle scores that leave torch, as for NumPy. Gives the tensor that is to leave."""
        raise NotImplementedError

    def _exit_torch(self, name: str, original: Callable[..., Any], tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        if has_values(tensor) and tensor.numel() > 1 and (name == "tolist" or not tensor.requires_grad):
            with private.without_modes():
                tensor = self.leaving(self._key(name), tensor)
        return original(tensor, *args, **kwargs)

    def _key(self, op: str, by_line: bool = True) -> tuple[Site, bool, int]:
        place = self.tracker.site(op) if by_line else Site(op, self.tracker.current), self.phase == "backward"
        self._seen[place] += 1
        return *place, self._seen[place]


class ChoiceRecorder(_ChoiceMode):
    """Records a run's choices in `choices`, and changes none."""

    def __init__(self, tracker: ModuleTracker) -> None:
        super().__init__(tracker)
        self.choices: Choices = {}

    def selected(self, key: Any, scores: Tensor, indices: Tensor, values: Tensor | None = None) -> None:
        self.choices[key] = Choice(scores.shape, indices.clone(), scores.gather(-1, indices))

    def decided(self, key: Any, scores: Tensor, result: Tensor, is_comparison: bool) -> Tensor:
        self.choices[key] = Choice(scores.shape, result.clone())
        return result

    def leaving(self, key: Any, scores: Tensor) -> Tensor:
        self.choices[key] = Choice(scores.shape, scores.detach().clone())
        return scores


class ChoiceReplayer(_ChoiceMode):
    """Puts the script's choices in place of the run's own, and lists in `changed` where those differed."""

    def __init__(self, tracker: ModuleTracker, script: ChoiceScript) -> None:
        super().__init__(tracker)
        self.changed: list[ChangedChoice] = []
        self._script = script

    def selected(self, key: Any, scores: Tensor, indices: Tensor, values: Tensor | None = None) -> None:
        choice = self._recorded(key, scores)
        if choice is None or choice.result.shape != indices.shape or torch.equal(choice.result, indices):
            return
        self.changed.append(_changed_selection(key[0], scores, indices, choice))
        indices.copy_(choice.result)
        if values is not None:
            values.copy_(scores.gather(-1, indices))

    def decided(self, key: Any, scores: Tensor, result: Tensor, is_comparison: bool) -> Tensor:
        choice = self._recorded(key, scores)
        if choice is None or torch.equal(wanted := choice.result.to(result.dtype), result):
            return result
        if not is_comparison:
            self.changed.append(ChangedChoice(key[0], 1, 1, is_opaque=True))
        elif wanted.shape == result.shape:
            # A mask's meaning lies in its rarer value: ten matches among a million pairs may all be lost.
            ones = int(wanted.count_nonzero())
            count = min(ones, wanted.numel() - ones) if wanted.dtype == torch.bool else wanted.numel()
            self.changed.append(ChangedChoice(key[0], count, int((wanted != result).sum())))
        else:
            return result
        return wanted.clone()

    def leaving(self, key: Any, scores: Tensor) -> Tensor:
        choice = self._recorded(key, scores)
        if choice is None or not 0 < _relative_error(scores, choice.result) <= self._script.tolerance:
            return scores
        self.changed.append(ChangedChoice(key[0], 1, 1, is_opaque=True))
        return choice.result.clone()

    def _recorded(self, key: Any, scores: Tensor) -> Choice | None:
        choice = None if key[0] in self._script.free else self._script.choices.get(key)
        return choice if choice is not None and choice.shape == scores.shape else None


def _lined_up(result: Tensor, scores: Tensor, dim: int | None) -> Tensor:
    """A view of a selection's result that has its choices along the last dimension."""
    if dim is None:
        return result.view(-1)
    return (result if result.dim() == scores.dim() else result.unsqueeze(dim)).movedim(dim, -1)


def _changed_selection(site: Site, scores: Tensor, indices: Tensor, choice: Choice) -> ChangedChoice:
    own, replayed = scores.gather(-1, indices), scores.gather(-1, choice.result)
    is_new = indices != choice.result
    if site.op == "topk":
        # The same k in another order are the same choice.
        is_new = ~torch.zeros_like(scores, dtype=torch.bool).scatter_(-1, choice.result, True).gather(-1, indices)
    wanted = own if choice.scores is None else choice.scores
    return ChangedChoice(
        site,
        total=indices.numel(),
        changed=int(is_new.sum()),
        tied=int((is_new & (own == replayed)).sum()),
        rows=scores.numel() // scores.shape[-1],
        candidates=scores.shape[-1],
        score_error=max(_relative_error(own, wanted), _relative_error(replayed, wanted)),
    )


def _relative_error(values: Tensor, reference: Tensor) -> float:
    """The relative distance over the values that are finite in both. That leaves out masked scores."""
    values, reference = values.detach().double(), reference.double()
    usable = values.isfinite() & reference.to(HALF.dtype).isfinite()
    return float(((values - reference)[usable].norm() / reference[usable].norm()).nan_to_num(0.0))
