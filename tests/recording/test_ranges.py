import math
from collections import Counter

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from fp16doctor.recording import sketch
from fp16doctor.recording.ranges import MOST_COUNTED, RangeCollector


def range_of(*tensors):
    collector = RangeCollector()
    for tensor in tensors:
        collector.on_output("layer", torch.nn.Identity(), tensor)
    collector.flush()
    return collector.ranges()["layer"]["activation"]


@settings(derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(st.lists(st.floats(width=32, allow_subnormal=False), min_size=1, max_size=200))
def test_a_range_matches_brute_force(values):
    found = range_of(torch.tensor(values))
    finite = [abs(value) for value in values if math.isfinite(value)]
    assert found.histogram == Counter(math.frexp(value)[1] - 1 for value in finite if value)
    assert (found.zeros, found.non_finite) == (finite.count(0), len(values) - len(finite))
    assert found.max == max(finite, default=None)
    assert found.min == min((value for value in finite if value), default=found.max)
    assert found.overflowed == int(torch.tensor(finite).half().isinf().sum())


def test_the_shares_are_those_that_a_cast_gives():
    values = torch.tensor([0.0, 1e-9, 1e-6, 1e-5, 1.0, 2.0, 3.0, 1e5])
    shares = range_of(values).to_dict()
    assert (shares["flushed"], shares["subnormal"], shares["overflowed"]) == (1 / 8, 2 / 8, 1 / 8)


def test_a_large_tensor_keeps_its_count_and_its_one_outlier():
    values = torch.ones(MOST_COUNTED * 8)
    values[12346] = -1e6
    found = range_of(values.view(512, -1).T)
    assert (found.max, found.overflowed) == (1e6, 1)
    assert found.count == pytest.approx(len(values), abs=2)


def test_a_step_with_many_large_tensors_counts_each_once():
    found = range_of(*(torch.full((MOST_COUNTED,), float(size)) for size in range(1, 301)))
    assert (found.min, found.max, found.count) == (1, 300, 300 * MOST_COUNTED)


@pytest.mark.parametrize("size", [10, MOST_COUNTED * 2])
def test_an_output_is_measured_before_a_later_layer_changes_it_in_place(size):
    collector, output = RangeCollector(), torch.full((size,), 3.0)
    collector.on_output("layer", torch.nn.Identity(), output)
    output.zero_()
    collector.flush()
    assert collector.ranges()["layer"]["activation"].histogram == {1: size}


def test_a_collector_that_began_in_inference_mode_goes_on_in_training():
    collector = RangeCollector()
    for is_inference in (True, False):
        with torch.inference_mode(is_inference):
            collector.on_output("layer", torch.nn.Identity(), torch.ones(3))
    collector.flush()
    assert collector.ranges()["layer"]["activation"].count == 6


@pytest.mark.parametrize("shape", [(512, 2048), (30_000, 64), (4093, 16)])
def test_a_sketch_keeps_relative_errors_even_for_a_gradient_of_rank_one(shape):
    torch.manual_seed(0)
    wanted = torch.randn(shape[0], 1) @ torch.randn(1, shape[1])
    error = 0.2 * torch.randn(shape[0], 1) @ torch.randn(1, shape[1])
    squares = sketch.compare({"w": sketch.sketch(wanted + error)}, {"w": sketch.sketch(wanted)})["w"]
    assert (squares.error / squares.reference) ** 0.5 == pytest.approx(float(error.norm() / wanted.norm()), rel=0.1)
