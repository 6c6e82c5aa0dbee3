"""Gradients folded to a few thousand numbers each, so that an FP32 run is cheap to keep and to compare with."""

import functools

import torch
from torch import Tensor

from fp16doctor.records.facts import SquaredNorms

# A prime, so that a matrix's rows never line up. Norms and distances keep to within a few percent.
_LENGTH = 4093

Sketches = dict[str, Tensor]


def sketch(gradient: Tensor) -> Tensor:
    """Fold a gradient by summing its slices with fixed random signs.

    That is linear, so the sketch of a difference is the difference of the sketches.
    """
    values = gradient.to_dense() if gradient.is_sparse else gradient
    values = (torch.view_as_real(values) if values.is_complex() else values).detach().reshape(-1).float()
    rows = len(values) // _LENGTH
    if rows < 2:
        return values.double()
    folded = _signs(rows, values.device) @ values[: rows * _LENGTH].view(rows, _LENGTH)
    return torch.cat([folded, values[rows * _LENGTH :]]).double()


def of_gradients(weights: dict[str, torch.nn.Parameter], scale: float = 1.0) -> Sketches:
    """Sketch each weight's gradient, unscaled. All go to one device, though the model may span several."""
    gradients = {name: weight.grad for name, weight in weights.items() if weight.grad is not None}
    home = next((gradient.device for gradient in gradients.values()), None)
    return {name: sketch(gradient).to(home) / scale for name, gradient in gradients.items()}


def are_finite(sketches: Sketches) -> bool:
    return not sketches or bool(torch.stack([folded.sum() for folded in sketches.values()]).isfinite().all())


def compare(result: Sketches, reference: Sketches) -> dict[str, SquaredNorms]:
    """Each parameter's distance from the reference. A missing gradient counts as zero."""
    pairs = [(result.get(name, torch.zeros_like(wanted)), wanted) for name, wanted in reference.items()]
    norms = [vector.norm() for got, wanted in pairs for vector in (got - wanted, wanted, got)]
    rows = torch.stack(norms).square().view(-1, 3).tolist() if norms else []
    return {name: SquaredNorms(*row) for name, row in zip(reference, rows, strict=True)}


@functools.lru_cache(maxsize=256)
def _signs(count: int, device: torch.device) -> Tensor:
    bits = torch.randint(2, (count,), generator=torch.Generator().manual_seed(count), device="cpu")
    return bits.to(device, torch.float32) * 2 - 1
