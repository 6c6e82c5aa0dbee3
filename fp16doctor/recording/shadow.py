"""The thorough recorder: runs each FP16 op a second time in FP32, and reports how the two differ."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fp16doctor.errors import errors_to
from fp16doctor.formats import HALF
from fp16doctor.recording import op_measurements as measure
from fp16doctor.recording.calls import CallTracker
from fp16doctor.recording.op_measurements import Measurement
from fp16doctor.recording.ops import OpInfo, OpRecorder, describe, first_output, float_inputs
from fp16doctor.recording.provenance import TensorProvenance
from fp16doctor.recording.readings import Readings, read
from fp16doctor.recording.tracker import ModuleTracker
from fp16doctor.records.facts import Extremes, Operand, OpFact, OpObserver, Repair
from fp16doctor.records.op_kinds import CASTS, INDEXED_WRITES, PRODUCTS, SINGULAR
from fp16doctor.records.profile import Site
from fp16doctor.torch_support import private
from fp16doctor.torch_support.private import Op
from fp16doctor.torch_support.tensors import has_values, min_and_max, narrow, widen
from fp16doctor.torch_support.trees import map_tensors
from fp16doctor.torch_support.wide_products import product_by_slices


class ShadowFp32Mode(OpRecorder):
    """Gives `observer` an OpFact for every floating-point result, and makes the repairs that it asks for.

    `live` is for a user's own training step. Its random draws stay as they are, nothing is repaired, and the observer
    hears of the ops only when `readings` is flushed. `attention_logits` also computes the logits that fused attention
    never stores, which costs as much as the attention itself.
    """

    def __init__(
        self, tracker: ModuleTracker, observer: OpObserver, live: bool = False, attention_logits: bool = False
    ) -> None:
        super().__init__(tracker, equal_draws=not live)
        self.provenance = TensorProvenance()
        # The forward op that each autograd node differentiates, by the node's number.
        self.node_sites: dict[int, Site] = {}
        # Left set when an op raises, since the exception does not name it.
        self.running_op: str | None = None
        # Enter this too, to have the user's own casts told from autocast's.
        self.calls = CallTracker()
        # If set, an error in measuring goes there, and the op's own result stands.
        self.on_error: Callable[[Exception], None] | None = None
        # If set, it hears of the ops that give no floating-point result, such as `.long()`, and of what they read.
        self.on_discrete: Callable[[Site, tuple[Operand, ...]], None] | None = None
        # If cleared, only a non-finite result is computed again. That shows each overflow, and no other cause.
        self.measures_rounding = True
        self._observer, self._attention_logits = observer, attention_logits
        self.readings = Readings()
        self._is_live, self._has_widened = live, False

    @property
    def raising_op(self) -> str | None:
        """The op to blame for an exception, or the function called if torch was making a tensor of a number."""
        return self.calls.function if self.running_op == "scalar_tensor" else self.running_op

    def site(self, info: OpInfo) -> Site:
        node = private.running_node() if self.phase == "backward" and not self.recomputing else None
        known = self.node_sites.get(private.node_number(node)) if node is not None else None
        return known or super().site(info)

    def record(self, op: Op, info: OpInfo, args: Any, kwargs: dict[str, Any]) -> Any:
        before = None
        # Our own ops are no part of the step, so any other recorder that is active must not see them.
        with errors_to(self.on_error), private.without_modes():
            site = self.site(info)
            if self.phase == "forward" or self.recomputing:
                self.node_sites.setdefault(private.latest_node_number(), site)
            inputs = float_inputs(args, kwargs)
            if self._has_widened and info.name in PRODUCTS and any(one.dtype == torch.float32 for one in inputs):
                # Autocast asked for FP16, and a repair has since put FP32 there.
                args = map_tensors(widen, args)
            before = _args_before(info, args)
            if self._has_widened and info.name in INDEXED_WRITES and args[0].dtype == HALF.dtype:
                # These refuse the FP32 values that a repair has left.
                args = map_tensors(functools.partial(narrow, dtype=HALF.dtype), args)
        self.running_op = info.name
        result = self.run(op, info, args, kwargs)
        self.running_op = None
        if before is not None and not self.recomputing and "out" not in kwargs:
            with errors_to(self.on_error), private.without_modes():
                result = self._observed(result, site, op, before, inputs, kwargs)
        return result

    def _observed(
        self, result: Any, site: Site, op: Op, args: Any, inputs: list[Tensor], kwargs: dict[str, Any]
    ) -> Any:
        """Tell the observer of an op's result. Gives the result to go on with, repaired if the observer asks."""
        output, info = first_output(result), describe(op)
        if not has_values(output):
            if self.on_discrete is not None and self.phase == "forward":
                self.on_discrete(site, self.provenance.operands(inputs))
            return result
        ends = min_and_max(output)
        # A live step cannot wait to learn which measurements will be needed.
        extremes = [] if self._is_live else torch.stack(ends).tolist()
        is_finite = Extremes(*extremes).are_finite if extremes else None
        fp32 = _in_fp32(op, info, args, kwargs, result) if self.measures_rounding or not is_finite else None
        tensors, fact_from = self._measured(site, info, args, inputs, (output, fp32), ends, is_finite)
        if self._is_live:
            self.readings.later(tensors, lambda numbers: self._observer.observe(fact_from(numbers)))
            return result
        fact = fact_from(extremes + read(tensors[len(ends) :]))
        if (repair := self._observer.observe(fact)) is None:
            return result
        repaired = self._repaired(repair, fact, info, output, fp32)
        return repaired if result is output else type(result)([repaired, *result[1:]])

    def _measured(
        self,
        site: Site,
        info: OpInfo,
        args: Any,
        inputs: list[Tensor],
        results: tuple[Tensor, Tensor | None],
        ends: Sequence[Tensor],
        is_finite: bool | None,
    ) -> tuple[list[Tensor], Callable[[list[float]], OpFact]]:
        """The tensors to read, and the function that makes a fact of their numbers. `results` are FP16's and FP32's."""
        (output, fp32), operands = results, self.provenance.operands(inputs)
        known = OpFact(
            site=site,
            phase=self.phase,
            inputs=operands,
            output=self.provenance.written(output),
            is_half=output.dtype == HALF.dtype,
            extremes=Extremes(0.0, 0.0),
            op=info.name,
            node=private.latest_node_number(),
            is_users_cast=self.calls.is_users_cast,
            is_zero_dim_cast=info.name in CASTS and not output.dim() and self.calls.is_scaling,
            under_autocast=self.calls.under_autocast,
            is_inner_gradient=self.phase == "forward" and private.running_node() is not None,
            attention_logit=measure.measure_attention_logit(info.name, inputs) if self._attention_logits else None,
        )
        parts: dict[str, Measurement[Any]] = {}
        if info.name in SINGULAR and inputs:
            parts["reads_zero"] = Measurement([inputs[-1].all()], lambda values: not next(values))
        if not is_finite:
            parts["non_finite"] = measure.measure_non_finite(args, [one.source is not None for one in operands], fp32)
        if not is_finite and info.mutates and known.is_half and self.phase == "forward":
            parts["store"] = measure.measure_store(info.name, output, self.tracker.names)
        if fp32 is not None and is_finite is not False:
            if self.phase == "backward":
                parts["gradient_rounding"] = measure.measure_gradient_rounding(output, fp32)
            else:
                parts["rounding"] = measure.measure_rounding(info.name, args, output, fp32)
        makers = {name: part.fact for name, part in parts.items()}
        return [*ends, *(tensor for part in parts.values() for tensor in part.tensors)], functools.partial(
            _fact, known, makers
        )

    def _repaired(self, repair: Repair, fact: OpFact, info: OpInfo, output: Tensor, fp32: Tensor | None) -> Tensor:
        """Replace a non-finite result with FP32's, or with zeros, so that the trace can find the next fault."""
        if repair is Repair.USE_ZEROS or fp32 is None:
            output.nan_to_num_(0.0, 0.0, 0.0)
        elif info.mutates:
            output.copy_(fp32.clamp(-HALF.largest, HALF.largest))
        else:
            output, self._has_widened = fp32, True
        self._observer.observe(
            fact._replace(
                output=self.provenance.written(output),
                is_half=output.dtype == HALF.dtype,
                extremes=measure.extremes_of(output),
                non_finite=None,
            )
        )
        return output


def _fact(known: OpFact, makers: dict[str, Callable[[Iterator[float]], Any]], numbers: list[float]) -> OpFact:
    values = iter(numbers)
    extremes = Extremes(next(values), next(values))
    # A store reads no values, and its name takes a search through the model.
    made = {name: make(values) for name, make in makers.items() if not (name == "store" and extremes.are_finite)}
    unwanted = ("non_finite",) if extremes.are_finite else ("rounding", "gradient_rounding")
    return known._replace(extremes=extremes, **{name: value for name, value in made.items() if name not in unwanted})


def _args_before(info: OpInfo, args: Any) -> Any:
    """Copy the arguments that an in-place op will overwrite. A fill's may be uninitialised, and becomes zeros."""
    if not info.mutates:
        return args
    overwrites = info.name in ("copy", "fill", "zero") or info.sampler
    return (map_tensors(torch.zeros_like if overwrites else torch.clone, args[0]), *args[1:]) if args else args


def _in_fp32(op: Op, info: OpInfo, args: Any, kwargs: dict[str, Any], result: Any) -> Tensor | None:
    """What an op that gave FP16 gives for the same inputs in FP32, or None if that cannot be had."""
    if first_output(result).dtype != HALF.dtype:
        return None
    if info.once_only:
        # A GPU's fused dropout returns its mask, so it need not draw again.
        return args[0].float() * result[1] / (1 - args[1]) if info.name == "native_dropout" else None
    if (product := product_by_slices(info.name, args, kwargs)) is not None:
        return product
    if info.name == "embedding":
        # It copies rows of a table that may be huge, and rounds nothing.
        return widen(result)
    widened = map_tensors(lambda tensor: widen(tensor).clone() if info.mutates else widen(tensor), args)
    options = kwargs | {"dtype": torch.float32} if kwargs.get("dtype") == HALF.dtype else kwargs
    if info.mutates and op.overloadpacket.__name__[-1] != "_":
        # It writes to an argument other than its first.
        return None
    try:
        fp32 = first_output(op(*widened, **map_tensors(widen, options)))
    except RuntimeError:
        # A few ops, such as softmax's backward, name their dtype in an argument of their own.
        return None
    return fp32 if has_values(fp32) and fp32.dtype == torch.float32 else None
