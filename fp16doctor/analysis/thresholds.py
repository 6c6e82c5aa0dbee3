"""Every number that separates a fault from noise, with its reason. Built-in rules refer to these by name."""

from fp16doctor.formats import FP16

# --- Errors against FP32. Each is relative: the norm of the difference over the norm of FP32's tensor.

# Healthy parameters stay under the larger of this and NOISE_FLOOR_MULTIPLE times their noise floor.
TOLERANCE = 0.1
NOISE_FLOOR_MULTIPLE = 3.0
# An output has been through one pass, where a gradient has been through two, and is what the user gets. FP16 leaves a
# healthy one within about 1% of its spread.
OUTPUT_TOLERANCE = 0.03
# An output that varies by less than this, or than its own size, is measured as if it varied by that much. An untrained
# model's logits and probabilities barely vary, and are read in units of 1.
LEAST_SPREAD = 1.0
# A loss can be near zero by chance, as a critic's is, or because it has converged. It is measured as at least this.
LEAST_LOSS = 0.25
# An error of this size or more is a fault. Models that stay below it often train as they do in FP32.
GROSS_ERROR = 0.3
# A whole gradient this wrong on one batch is a fault, however many good batches it is pooled with.
RUINOUS_ERROR = 0.5
# A parameter this wrong will not come back under GROSS_ERROR on further batches, so a trial can stop early.
DECISIVE_ERROR = 2 * GROSS_ERROR
# With a noise floor this high, the true gradient is zero, as it is for a bias before BatchNorm.
PURE_NOISE = 0.8
# In a model whose noise floor is above this, rounding now and then flips which token is attended to, and the error of
# that one batch can be any size: wav2vec2's ranges from 2% to 200%, in FP16 and in nudged FP32 alike.
SENSITIVE_NOISE_FLOOR = 0.02
# Such a model's noise floor varies as much, so it is measured up to this many times before a batch counts as wrong.
MOST_NOISE_FLOOR_RUNS = 4
# Noise changes a gradient's direction and keeps its norm. One that is left with less than this share of its norm has
# flushed, and needs to exceed its noise floor only by the smaller multiple.
SHRUNK_LENGTH = 0.25
SHRUNK_NOISE_FLOOR_MULTIPLE = 1.5
# A tensor with no more values than this can be near zero by chance, and its relative error is then any size.
FEW_VALUES = 16
# Two FP32 runs of one step differ only by the order of a GPU's atomic sums, which stays far below this.
RERUN_TOLERANCE = TOLERANCE / 10

# Rounding alone leaves a next-token distribution within about 0.001 nats of FP32's, and 4-bit weights within 0.1.
GENERATION_DIVERGENCE = 0.05

# --- Large values.

# Peaks on unseen batches reach two to three times those of a short sample.
DEFAULT_HEADROOM = 4.0
# An FP16 peak within this factor of an FP32 one is the same value, after the roundings of the layers before it.
SAME_PEAK = 1.1
# An attention mask is at least this negative; the mildest in common use is -10,000.
MASK_MAGNITUDE = 1000.0
# A mask pushes values one way only. Real activations have a positive side within this factor of their negative one.
MASK_ASYMMETRY = 16.0
# With fewer steps, or a looser fit (R squared), batch-to-batch noise in a peak passes for growth.
GROWTH_FEWEST_STEPS = 6
GROWTH_LEAST_FIT = 0.85
# Rounding in the running sums gives a constant peak a rise below this, which would otherwise count as a perfect fit.
GROWTH_LEAST_RISE = 1e-6
# Growth matters once a value's square would overflow, and the limit is within a short run.
GROWTH_LEAST_PEAK = 256.0
GROWTH_MOST_STEPS_LEFT = 500

# --- Lost precision.

# How many ops downstream a rounding can still be named as the cause of what goes wrong there.
CAUSE_REACH = 8
# A second rounding of the same values errs differently, so this share of an error counts as reproducing it.
REPRODUCED_SHARE = 0.4
# Where FP16 gives infinity, FP32 with the same rounding may only give something huge: this many times the true result.
BLOWN_UP_ERROR = 1e4
# With logits where the format's steps are this wide (from 512 in FP16), rounding moves an attention weight by 28%.
COARSE_LOGIT = 0.5
# With steps this many radians wide, a sine is off by a percent or more.
COARSE_ANGLE = 2.0**-5
# A difference this many times smaller than its terms has lost three of FP16's eleven bits.
CANCELLED_FACTOR = 8.0
# A later line whose values are this many times larger has squared them, and is where the digits are lost.
MAGNIFIED_PEAK = 16.0

# --- Discrete choices: matches, top-k, comparisons and samples.

# If scores are this close to FP32's, a choice between them can only flip to one that is about as good.
SCORE_TOLERANCE = 0.02
# Healthy rounding flips about one routing choice in a hundred.
MANY_CHANGED_SHARE = 0.1
# An equally good match leaves the loss within this of where it was.
SAME_LOSS = 0.05

# --- Underflow.

# A few of any op's values flush to zero. This share of them is more than chance.
NOTABLE_FLUSHED_SHARE = 0.05
# Losing less than this of a gradient's norm in one op is the ordinary cost of FP16.
NOTABLE_GRADIENT_LOSS = 0.2
# A gradient whose largest value is this small has at most four bits left, and its typical values one or two.
STARVED_PEAK = 16 * FP16.smallest_subnormal
# A gradient this small can flush whole in one op. Zeros that come from a larger one are true zeros.
FRAIL_PEAK = 16 * FP16.smallest_normal
# A whole module is named if this share of its parameters deviate. A bias sums over the batch, and may come through.
DEVIATING_PARAMETER_SHARE = 0.75

# --- Loss scales.

# Gradients vary from batch to batch, and a scaler needs room to back off.
NARROWEST_WINDOW = 16.0
# The underflow error allowed in one tensor. Those of many add up in a gradient, and those inside a module go unseen.
TENSOR_TOLERANCE = TOLERANCE / 8
# A stock scaler starts at 2^16, so after this many skipped steps in a row it has passed a scale of 1.
HOPELESS_SKIPS = 17
# No scaler has so much hysteresis that it stays where it is through this many overflows in a row.
STUCK_SCALE_STEPS = 8
# With fewer steps than this after the scaler has settled, skipping some is an accident and not a habit.
FEWEST_SETTLED_STEPS = 8
# A settled scaler skips one step in 2,000. At this share, much of the data is never trained on.
HABITUAL_SKIP_SHARE = 0.25
# A healthy run backs off from 2^16 to 1 at worst. One that skips this often and ends this low has no usable scale.
COLLAPSED_SKIPS = 8
COLLAPSED_SCALE = 0.01
# A settled scale that falls by this factor points to batches that fail at any scale. Healthy gradients seldom grow so
# much.
SUNKEN_SCALE_FACTOR = 512.0
# A loss scale below this could be confused with a batch size or a count of steps in the loop's own arithmetic.
DISTINCT_SCALE = 128.0
# A smaller factor on a loss is taken for a loss weight, and not for a hand-written loss scale.
LEAST_HAND_SCALE = 8.0
# A few skipped steps use up a little of any schedule. With this share of its range gone, a warm-up has not happened.
MISSED_SCHEDULE_SHARE = 0.5
# Any real gradient overflows long before this scale, so a scaler that gets here is seeing zeros.
RUNAWAY_SCALE = 1e12

# --- Weights and optimizer state stored in FP16.

# An in-place update must lose its increments on this many steps to count as a stalled moving average.
FEWEST_AVERAGE_UPDATES = 3
# A few values of any tensor stall or flush. From these shares on, the tensor as a whole counts as doing so.
STALLED_AVERAGE_SHARE = 0.9
STALLED_WEIGHT_SHARE = 0.75
FLUSHED_MOMENT_SHARE = 0.5
# When the cure is one call to `prepare`, it is worth a note from this share on.
NEEDS_PREPARE_SHARE = 0.5
# An eps below this is zero in FP16.
FLUSHING_EPS = FP16.flushes_to_zero

# --- Source patches.

# A source patch from `fix` that changes FP32's results by less than this has only reordered roundings.
FP32_UNCHANGED = 1e-5
# A larger eps may change them by this much, which is about what FP16's own rounding does to a gradient.
FP32_CHANGE_ALLOWED = 0.01
