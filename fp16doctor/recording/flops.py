"""Counts each module's own matrix FLOPs in a forward pass. The backward pass is in proportion."""

import math
from collections import Counter
from typing import Any

from torch.utils.flop_counter import flop_registry

from fp16doctor.recording.ops import OpInfo, OpRecorder
from fp16doctor.recording.tracker import ModuleTracker
from fp16doctor.torch_support.private import Op


class FlopRecorder(OpRecorder):
    """Adds up `flops` by the innermost module that was running."""

    def __init__(self, tracker: ModuleTracker) -> None:
        super().__init__(tracker)
        # The loss code is None.
        self.flops: Counter[str | None] = Counter()

    def record(self, op: Op, info: OpInfo, args: Any, kwargs: dict[str, Any]) -> Any:
        result = op(*args, **kwargs)
        formula = flop_registry.get(op.overloadpacket)
        count = formula(*args, **kwargs, out_val=result) if formula else _unregistered(info.name, args)
        self.flops[self.tracker.current] += int(count)
        return result


def _unregistered(name: str, args: Any) -> int:
    """The FLOPs of a product that torch's registry leaves out."""
    if name == "_scaled_dot_product_flash_attention_for_cpu":
        queries, keys, values = args[:3]
        return int(2 * math.prod(queries.shape[:-1]) * keys.shape[-2] * (queries.shape[-1] + values.shape[-1]))
    if name in ("mkldnn_rnn_layer", "_cudnn_rnn"):
        weights = args[1] if name == "_cudnn_rnn" else args[1:3]
        return int(2 * math.prod(args[0].shape[:-1]) * sum(weight.numel() for weight in weights))
    if name in ("mv", "dot", "addmv"):
        return int(2 * args[1 if name == "addmv" else 0].numel())
    return 0
