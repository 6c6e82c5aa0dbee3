"""Plants a fault in any configuration, behind a layer drawn at random.

Each fault is the identity in exact arithmetic, so the model still computes what it did in FP32. In FP16 it ruins what
the layer returns. Its constants are fitted to the size of that layer's output, and to nothing else.
"""

import dataclasses
import random
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from benchmarks.sweep.configuration import Configuration

# A fault is fitted to the weights and the first batch of this seed, so it is labelled and scanned with this seed too.
PLANTED_SEED = 0
LARGEST = torch.finfo(torch.float16).max


@dataclass(frozen=True)
class OutputSize:
    """The largest magnitude and the root mean square of what a layer returned in FP32."""

    peak: float
    typical: float


class Overflow(nn.Module):
    """Multiplies until the peak is four times FP16's largest value, and divides again. Infinities come out."""

    def __init__(self, size: OutputSize) -> None:
        super().__init__()
        self.gain = 4 * LARGEST / size.peak

    def forward(self, x: Tensor) -> Tensor:
        return x * self.gain / self.gain


class HiddenOverflow(nn.Module):
    """Normalises by squares that overflow, and restores the size. The root of infinity is zero, so zeros come out."""

    def __init__(self, size: OutputSize) -> None:
        super().__init__()
        self.gain = 1024 / size.peak

    def forward(self, x: Tensor) -> Tensor:
        large = x * self.gain
        normalised = large * (large * large).mean().rsqrt()
        return (normalised * x.float().square().mean().sqrt()).to(x.dtype)


class Cancellation(nn.Module):
    """Adds an offset at which FP16's steps are eight times a typical value, and subtracts it again."""

    def __init__(self, size: OutputSize) -> None:
        super().__init__()
        self.gain, self.offset = 1 / size.typical, 12_288.0

    def forward(self, x: Tensor) -> Tensor:
        return (x * self.gain + self.offset - self.offset) / self.gain


class Underflow(nn.Module):
    """Shrinks until a typical value is a quarter of what rounds to zero, and grows back in FP32."""

    def __init__(self, size: OutputSize) -> None:
        super().__init__()
        self.gain = 2.0**-27 / size.typical

    def forward(self, x: Tensor) -> Tensor:
        return ((x * self.gain).float() / self.gain).to(x.dtype)


FAULTS = {"overflow": Overflow, "hidden-overflow": HiddenOverflow, "cancellation": Cancellation, "underflow": Underflow}


@dataclass(frozen=True)
class Planted:
    """A configuration with one fault in it. `module` names the module that holds the faulty line."""

    configuration: Configuration
    kind: str
    module: str


def plant(configuration: Configuration, kind: str) -> Planted:
    """The same name and kind always draw the same layer."""
    name, sizes = f"{configuration.name}+{kind}", output_sizes(configuration)
    place = random.Random(name).choice(sorted(sizes))

    def build_model() -> nn.Module:
        model = configuration.build_model()
        layer = model.get_submodule(place)
        # A hook, and not a wrapper, since models read their layers' attributes.
        layer.planted = FAULTS[kind](sizes[place])
        layer.register_forward_hook(lambda module, _, output: module.planted(output))
        return model

    return Planted(dataclasses.replace(configuration, name=name, build_model=build_model), kind, f"{place}.planted")


def output_sizes(configuration: Configuration) -> dict[str, OutputSize]:
    """For each linear or convolution layer that returns one tensor, not all zeros, and gets a gradient."""
    model, batches = configuration.build(PLANTED_SEED)
    layers = {layer: name for name, layer in model.named_modules() if name and _multiplies_by_a_weight(layer)}
    sizes: dict[nn.Module, OutputSize] = {}

    def measure(layer: nn.Module, _: object, output: object) -> None:
        if isinstance(output, Tensor) and output.any():
            values = output.detach()
            sizes.setdefault(layer, OutputSize(float(values.abs().max()), float(values.square().mean().sqrt())))

    for layer in layers:
        layer.register_forward_hook(measure)
    loss = configuration.loss(model, batches[0])
    loss.backward()
    learning = (layer for layer in sizes if any(one.grad is not None for one in layer.parameters()))
    return {layers[layer]: sizes[layer] for layer in learning}


def _multiplies_by_a_weight(module: nn.Module) -> bool:
    weight = getattr(module, "weight", None)
    is_layer = isinstance(weight, Tensor) and weight.dim() > 1 and next(module.children(), None) is None
    return is_layer and not isinstance(module, nn.Embedding | nn.LayerNorm)
