"""The search alone, against a stand-in for the model whose culprits are known."""

import random
from collections import Counter

import pytest
from torch import nn

from fp16doctor.tuning.plan import Outcome, Plan, Suggestion
from fp16doctor.tuning.search_space import SearchSpace


def space(blocks):
    model = nn.Sequential(
        *(nn.Sequential(nn.LayerNorm(1), nn.Linear(1, 1), nn.GELU(), nn.Linear(1, 1)) for _ in range(blocks))
    )
    names = dict(model.named_modules())
    flops = Counter({name: 1 for name, module in names.items() if isinstance(module, nn.Linear)})
    return SearchSpace(model, "autocast", names, flops, Counter(names.keys()))


def solve(searched, evaluator):
    plan, tried = Plan(searched).run(), set()
    try:
        candidate = next(plan)
        while True:
            tried.add(candidate.switches)
            candidate = plan.send(evaluator(candidate.switches))
    except StopIteration as stop:
        return stop.value.winner.switches, len(tried)


@pytest.mark.parametrize("seed", range(5))
def test_three_culprits_in_200_blocks_are_found_with_no_evidence(seed):
    searched = space(200)
    culprits = set(random.Random(seed).sample(searched.switches, 3))
    found, trials = solve(searched, lambda chosen: Outcome(None if culprits <= chosen else "fails"))
    assert found == culprits
    assert trials <= 40


def test_misleading_evidence_is_dropped_and_a_pair_that_only_works_together_is_found():
    wrong = (Suggestion(frozenset({"3.1"}), "a false trail"),)
    found, _ = solve(
        space(10), lambda chosen: Outcome(None) if {"1.0", "8.3"} <= chosen else Outcome("fails", suggestions=wrong)
    )
    assert found == {"1.0", "8.3"}


def test_of_two_cures_the_cheaper_is_taken():
    found, _ = solve(space(10), lambda chosen: Outcome(None if chosen & {"2.1", "7.2"} else "fails"))
    assert found == {"7.2"}
