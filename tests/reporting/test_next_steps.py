"""The command that a report ends with."""

import dataclasses

from fp16doctor.bench.advice import recommend
from fp16doctor.records.profile import Run
from fp16doctor.records.report import Report
from fp16doctor.records.timing import Bench, Facts, Timing
from fp16doctor.reporting.next_steps import after_bench, next_step

RUN = Run("bench", "model.py", 6, 0, "cpu", "native", "all", 1.0, {})
FP32_WINS = (Timing("fp32", 4, 10.0, 0.1), Timing("autocast", 4, 20.0, 0.1))


def next_step_after(*results, run=RUN):
    facts = Facts("a CPU")
    return after_bench(Bench(recommend(results, facts), results, facts, run, 120))


def test_a_finished_bench_that_fp32_wins_suggests_larger_batches():
    assert next_step_after(*FP32_WINS)[1] == "fp16doctor bench model.py --batch-sizes 16"


def test_a_bench_that_ran_out_of_time_suggests_more_time_for_the_same_batches():
    with_a_map = dataclasses.replace(RUN, map_file="my map.json")
    _, command = next_step_after(*FP32_WINS, Timing("fp32", 8, status="out-of-time"), run=with_a_map)
    assert command == "fp16doctor bench model.py --map 'my map.json' --batch-sizes 4,8 --timeout 480"


def test_a_bench_that_ran_out_of_memory_suggests_no_larger_batch():
    too_large = [Timing(mode, 8, status="out-of-memory") for mode in ("fp32", "autocast")]
    assert next_step_after(*FP32_WINS, *too_large) == ("Change nothing. Larger batches run out of memory.", None)


def test_a_script_that_took_no_step_is_to_be_checked_under_its_launcher():
    run = dataclasses.replace(RUN, command="watch", script="train.py --lr 1", launcher="torchrun --nproc-per-node 2")
    command = next_step(Report("inconclusive", (), None, (), run)).command
    assert command == "torchrun --nproc-per-node 2 train.py --lr 1"
