"""The kinds of signal that a rule can test, each with the values that it carries."""

from typing import NamedTuple


class Kind(NamedTuple):
    """What a signal means, and the values that a rule may test or print."""

    meaning: str
    values: tuple[str, ...]


_ERROR = ("error", "floor", "parameter", "quantity", "effect")
_SCALES = ("lowest", "highest", "suggested")

SIGNALS = {
    "peak": Kind("the largest value that an FP16 op gave", ("peak", "input_peak", "headroom", "input_headroom")),
    "growth": Kind("an FP16 op's peak rises steadily", ("first", "last", "steps", "steps_left")),
    "overflow": Kind("a finite FP32 result became infinite in FP16", ("peak", "activations", "when")),
    "hidden-overflow": Kind("an overflow that left the loss finite", ("peak", "error", "effect")),
    "mask-overflow": Kind("a mask overflowed to -inf, and a later op gave NaN", ("peak", "effect")),
    "lost-constant": Kind("a small constant rounded to zero", ("constant", "effect")),
    "absorbed-constant": Kind("adding a small constant changed nothing", ("constant", "effect")),
    "rounded-bound": Kind("a clamp's bound rounded to 1 or 0", ("constant", "effect")),
    "saturated": Kind("a sigmoid, tanh or softmax rounded to 0 or 1 before this op", ("producer", "effect")),
    "flushed": Kind("values rounded to zero", ("peak", "share", "effect")),
    "non-finite": Kind("an op made NaN or infinity from finite values", ()),
    "inner-gradient": Kind("`autograd.grad` gave NaN or infinity for finite, unscaled outputs", ()),
    "raises": Kind("the FP16 step raised and the FP32 step did not", ("cause", "exception")),
    "rounding": Kind("rounding this op alone reproduces the error", ("peak", "spacing", "cause", "reader", *_ERROR)),
    "unfaithful": Kind("gradients or outputs differ from FP32, and no single op explains it", _ERROR),
    "flipped-choice": Kind("rounding changed a discrete choice to an equally good one", ()),
    "needs-scale": Kind("gradients flush at the starting scale, not at a larger one", ("scale", *_SCALES, *_ERROR)),
    "underflow": Kind("gradients flush at the largest scale that does not overflow", ("scale", "origin", *_ERROR)),
    "window": Kind("the loss scales that keep gradients faithful", ("scale", "width", "backoffs", *_SCALES)),
    "scaler-bounds": Kind("the map's floor keeps the scale above the window", ("min_scale", "highest")),
    "scaler-refuses": Kind("a GradScaler raises on a parameter's gradient", ("parameter", "dtype", "exception")),
    "ignores-scale": Kind("gradients do not grow with the loss scale, even in FP32", ("scale", *_ERROR)),
    "stale-cast": Kind("a weight changed while autocast held its FP16 copy", ("effect",)),
    "poisoned": Kind("a buffer is non-finite after the FP16 step", ("buffer",)),
    "bad-values": Kind("the data or the weights are non-finite", ("holder",)),
    "fp32-fault": Kind("the FP32 step is non-finite too", ()),
    "half-in-fp32": Kind("the FP32 run could not do without a half-precision op", ()),
    "irreproducible": Kind("a second FP32 run of a step gave other results", ("error",)),
    "fp16-unused": Kind("no op ran in FP16 under autocast", ("products",)),
    "generation": Kind("how generated tokens compare with FP32's", ("tokens", "agreement", "kl_divergence")),
    "unused-entry": Kind("a map entry governs no module that was called", ("entry",)),
    "bad-cast": Kind("a weight or buffer changes when cast to FP16", ("tensor", "peak", "error")),
    "optimizer-range": Kind("eps or squared gradients are below FP16's range", ("eps", "share", "optimizer")),
    "small-update": Kind("weight updates are below FP16's spacing", ("share", "optimizer")),
    "small-average": Kind("a moving average's updates are below FP16's spacing", ("share", "tensor")),
    "scaled-gradients": Kind("gradients were used before `unscale_`", ("action", "scale")),
    "wrongly-scaled": Kind("a gradient was unscaled `twice`, or a part of it `never`", ("action", "scale", "harm")),
    "partly-unscaled": Kind("a loop divided only some gradients by its own loss scale", ("scale", "count", "total")),
    "side-fault": Kind("another rule's fault, in code that no gradient passes through", ("what", "advice")),
    "array-overflow": Kind("NumPy overflowed after an FP16 tensor had become an array", ()),
    "stale-cache": Kind("a loop computed with an FP16 copy that autocast should not have kept", ("cause", "harm")),
    "side-overflow": Kind("an overflow in code that no gradient passes through", ("peak",)),
    "weights-non-finite": Kind("weights became NaN or infinite", ("cause", "harm", "cure")),
    "weights-stuck": Kind("no weight changed, though steps were taken", ("steps",)),
    "schedule-missed": Kind(
        "the learning rate moved far before the first step was taken", ("skipped", "start", "first")
    ),
    "scaler-misuse": Kind("a GradScaler raised over the order of its calls", ("cause", "exception", "harm", "cure")),
    "no-training": Kind("the script called a model in FP16, and never backward", ("calls",)),
    "not-captured": Kind("the script's step could not be run again, so it was only watched", ("reason",)),
    "no-scaler": Kind("gradients flushed in a loop with no scaler", ("share",)),
    "starved": Kind("a module's gradients flushed under the loop's scaler", ("share", "scale", "room")),
    "past-scaler": Kind("`optimizer.step()` ran on scaled gradients", ("scale",)),
    "half-parameters": Kind("a GradScaler met FP16 parameters", ("count",)),
    "bfloat16-parameters": Kind("a GradScaler raised on bfloat16 parameters", ("count",)),
    "scale-stuck": Kind("steps overflow, and the loss scale does not back off", ("scale", "steps")),
    "scale-restarts": Kind("the loss scale went back to its start, and backed off again", ("scale", "share")),
    "anomaly-raises": Kind("anomaly detection raised on scaled gradients, from a finite loss", ("exception",)),
    "scale-history": Kind("how the loop's scale moved", ("first", "last", "steps", "skipped", "late_skips")),
    "no-fp16": Kind("no op ran in FP16", ("asked",)),
    "crash": Kind("the script raised", ("exception",)),
}
