"""Made-up pictures and sound with the coarse statistics of real ones. White noise gives unlikely activations."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor


def images(count: int, channels: int, size: tuple[int, ...]) -> Tensor:
    """A batch of pictures: layers of smooth noise, the coarse ones strongest, normalised to unit variance."""
    picture = torch.zeros(count, channels, *size)
    for cells in (2, 4, 8, 16, 32, 64):
        grid = torch.randn(count, 1, cells, cells) + 0.5 * torch.randn(count, channels, cells, cells)
        picture += F.interpolate(grid, size, mode="bilinear") / math.sqrt(cells)
    return (picture / picture.std()).clamp(-2.2, 2.6)


def voice(seconds: float, rate: int) -> Tensor:
    """A sound like speech: harmonics of a wandering pitch, whose strengths change from syllable to syllable."""
    length, harmonics = int(seconds * rate), torch.arange(1, 25)[:, None]

    def wander(rows: int, times_a_second: int) -> Tensor:
        return F.interpolate(torch.rand(1, rows, int(seconds * times_a_second) + 2), length, mode="linear")[0]

    phase = torch.cumsum(100 + 60 * wander(1, 3), -1) * 2 * math.pi / rate
    sound = (torch.sin(harmonics * phase) * wander(len(harmonics), 6) ** 3 / harmonics).sum(0) * wander(1, 8)[0] ** 2
    return 0.3 * sound / sound.abs().max() + 0.002 * torch.randn(length)
