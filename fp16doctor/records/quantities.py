"""Formats numbers for messages and reports."""

import math


def number(value: float) -> str:
    """Format a value to three significant digits, or from 1,000 to a billion, as a whole number with commas."""
    if 1000 <= abs(value) < 1e9:
        return f"{value:,.0f}"
    # Three digits would turn the bound 0.9999 into the 1 that it must not be.
    return f"{value:.10g}" if 0 < abs(abs(value) - 1) < 1e-3 else f"{value:.3g}"


def percent(share: float) -> str:
    """Format a share as a percentage, with more decimals for a small one. A non-finite share reads "wholly"."""
    if not math.isfinite(share):
        return "wholly"
    return f"{share:,.0%}" if share >= 0.1 or share == 0 else f"{share:.1%}" if share >= 0.001 else f"{share:.2%}"


def scale(value: float) -> str:
    """Format a loss scale or a factor. A power of two outside 1 to 65,536 is written as 2^n."""
    exponent = math.log2(value) if 0 < value < math.inf else 0.5
    return f"2^{exponent:.0f}" if exponent.is_integer() and not 0 <= exponent <= 16 else number(value)


def counted(count: int, noun: str) -> str:
    """A count with its noun in the singular or the plural, such as "3 steps"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
