"""Learns where an FP16 run rounds, then repeats chosen roundings in an FP32 run to see what each one does."""

import math
from collections import defaultdict
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from fp16doctor.recording.hazards import Hazard
from fp16doctor.recording.ops import CASTS, OpInfo, OpRecorder, first_output, has_values, storage_key
from fp16doctor.recording.shadow import LOGS, Lineage, ShadowFp32Mode, reads_masks
from fp16doctor.recording.tracker import ModuleTracker
from fp16doctor.records.profile import Site
from fp16doctor.torch_support.private import Op
from fp16doctor.torch_support.trees import map_tensors, tensors_in

# An op, told from others on its line by the shapes that it reads.
OpKey = tuple[Site, tuple[torch.Size, ...]]
# Which of an op's tensors is rounded: an input's position, or OUTPUT.
Rounding = tuple[OpKey, int]
OUTPUT = -1

_FUSED_ATTENTION = "_scaled_dot_product"


def line_of(site: Site) -> Site:
    return site._replace(op=None)


def _key(site: Site, inputs: list[Tensor]) -> OpKey:
    return site, tuple(each.shape for each in inputs)


class RoundingSurvey(ShadowFp32Mode):
    def __init__(self, tracker: ModuleTracker) -> None:
        super().__init__(tracker)
        # By the line that does the rounding, in the order of the run.
        self.roundings: dict[Site, set[Rounding]] = defaultdict(set)
        self.hazards: dict[Site, list[Hazard]] = defaultdict(list)
        self.attention_logits: dict[Site, float] = {}
        # For a line that saturates, the log that reads its result.
        self.logs_after: dict[Site, Site] = {}
        self.mask_lines: set[Site] = set()
        self.modules_with_angles: set[str | None] = set()
        self._cast_by: WeakKeyDictionary[torch.UntypedStorage, Site] = WeakKeyDictionary()
        self._computed: WeakKeyDictionary[torch.UntypedStorage, None] = WeakKeyDictionary()
        self._latest_product: OpKey | None = None
        self._upcasts: set[Site] = set()

    def inspected(self, lineage: Lineage, inputs: list[Tensor], output: Tensor) -> None:
        if self.phase != "forward":
            return
        site, key = lineage.site, _key(lineage.site, inputs)
        if site.op in CASTS and inputs:
            self._note_cast(site, inputs[-1], output)
        else:
            self._note_op(key, inputs, output)
        self._computed[storage_key(output)] = None
        for hazard in lineage.hazards:
            if hazard.age == 1:
                self.hazards[line_of(site)].append(hazard)
            elif hazard.kind == "mask-overflow" and reads_masks(site):
                self.mask_lines.add(line_of(hazard.site))
            elif hazard.kind == "saturated" and site.op in LOGS:
                self.logs_after.setdefault(line_of(hazard.site), site)
        if site.op in ("sin", "cos"):
            self.modules_with_angles.add(site.module)
        self._note_attention(key, inputs)

    def _note_cast(self, site: Site, source: Tensor, output: Tensor) -> None:
        if source.dtype == torch.float16:
            self._upcasts.add(line_of(site))
        # The FP32 run has no such op, so the rounding is done for it by whichever op reads the result.
        if source.dtype != torch.float16 and output.dtype == torch.float16:
            self._cast_by[storage_key(output)] = line_of(site)
            self.roundings.setdefault(line_of(site), set())
        elif storage_key(source) in self._cast_by:
            self._cast_by[storage_key(output)] = self._cast_by[storage_key(source)]

    def _note_op(self, key: OpKey, inputs: list[Tensor], output: Tensor) -> None:
        line = line_of(key[0])
        for position, tensor in enumerate(inputs):
            if storage_key(tensor) in self._cast_by:
                self.roundings[self._cast_by[storage_key(tensor)]].add((key, position))
            elif tensor.dtype == torch.float16 and storage_key(tensor) not in self._computed:
                self.roundings[line].add((key, position))
        if output.dtype == torch.float16:
            self.roundings[line].add((key, OUTPUT))

    def _note_attention(self, key: OpKey, inputs: list[Tensor]) -> None:
        site = key[0]
        if site.op == "bmm":
            self._latest_product = key
        if str(site.op).startswith(_FUSED_ATTENTION) and inputs[0].dtype == torch.float16:
            queries, keys = inputs[0].float(), inputs[1].float()
            keys = keys.repeat_interleave(queries.shape[-3] // keys.shape[-3], -3)
            logits = queries @ keys.mT / math.sqrt(queries.shape[-1])
        elif site.op == "_safe_softmax" and self._latest_product and line_of(site) in self._upcasts:
            # With dropout, the CPU takes attention apart and works on FP32 copies of the FP16 queries and keys.
            key, logits = self._latest_product, inputs[0]
        else:
            return
        self.roundings[line_of(site)] |= {(key, 0), (key, 1)}
        peak = float(logits.amax(-1).nan_to_num(0.0, 0.0, 0.0).abs().max())
        self.attention_logits[line_of(site)] = max(peak, self.attention_logits.get(line_of(site), 0.0))


class RoundingInjector(OpRecorder):
    """In an FP32 run, rounds the given tensors to FP16's grid and changes nothing else."""

    def __init__(self, tracker: ModuleTracker, roundings: set[Rounding]) -> None:
        super().__init__(tracker)
        self._positions: dict[OpKey, set[int]] = defaultdict(set)
        for key, position in roundings:
            self._positions[key].add(position)
        self._ops = {key[0].op for key in self._positions}

    def record(self, op: Op, info: OpInfo, args: Any, kwargs: dict[str, Any]) -> Any:
        if info.name not in self._ops or (self.phase == "backward" and not self.recomputing):
            return op(*args, **kwargs)
        inputs = [each for each in tensors_in((args, kwargs)) if has_values(each)]
        positions = self._positions.get(_key(self.site(info), inputs), set())
        # An in-place op must still write to the caller's tensor.
        chosen = {id(inputs[at]) for at in positions if at != OUTPUT and not (info.mutates and at == 0)}
        args, kwargs = map_tensors(lambda each: _rounded(each) if id(each) in chosen else each, (args, kwargs))
        result = op(*args, **kwargs)
        if OUTPUT in positions and has_values(output := first_output(result)):
            output.copy_(_rounded(output))
        return result


def _rounded(tensor: Tensor) -> Tensor:
    return tensor.half().to(tensor.dtype)
