import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fp16doctor.formats import FP16, FloatFormat, power_of_two_below


@pytest.mark.parametrize("form", [FP16, FloatFormat("bfloat16", "bfloat16", exponent_bits=8, fraction_bits=7)])
def test_the_limits_are_those_that_torch_reports(form):
    info = torch.finfo(form.dtype)
    assert (form.largest, form.smallest_normal, form.spacing) == (info.max, info.smallest_normal, info.eps)


@given(st.floats(width=32, allow_nan=False) | st.floats(-70_000, 70_000, width=32) | st.floats(0, 2**-13, width=32))
def test_rounding_agrees_with_a_cast(value):
    assert FP16.rounded(value) == torch.tensor(value).half().item()


def test_a_value_just_under_a_power_of_two_falls_to_the_one_before():
    assert [power_of_two_below(value) for value in (1024, math.nextafter(1024, 0), 0.3)] == [1024, 512, 0.25]
