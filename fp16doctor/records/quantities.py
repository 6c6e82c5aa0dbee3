"""Numbers as people read them."""

import math


def number(value: float) -> str:
    if 1000 <= abs(value) < 1e9:
        return f"{value:,.0f}"
    # Three digits would turn the bound 0.9999 into the 1 that it must not be.
    return f"{value:.10g}" if 0 < abs(abs(value) - 1) < 1e-3 else f"{value:.3g}"


def percent(share: float) -> str:
    if not math.isfinite(share):
        return "wholly"
    return f"{share:,.0%}" if share >= 0.1 or share == 0 else f"{share:.1%}" if share >= 0.001 else f"{share:.2%}"


def scale(value: float) -> str:
    exponent = math.log2(value) if 0 < value < math.inf else 0.5
    return f"2^{exponent:.0f}" if exponent.is_integer() and not 0 <= exponent <= 16 else number(value)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
