"""The sweep's command line. The package's docstring says how to run it."""

import argparse
import importlib
import sys
import time
import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import fp16doctor
from benchmarks import sweep
from benchmarks.sweep.configuration import Configuration
from benchmarks.sweep.labels import Label, describe_error, load_labels, measure_label, save_labels
from benchmarks.sweep.planted import FAULTS, PLANTED_SEED, Planted, plant
from benchmarks.sweep.planted_labels import measure_harm

LIBRARIES = ("torchvision", "timm", "diffusers", "transformers", "monai", "pyg", "torchmetrics", "lightning")
# Stands in for the verdict of a scan that raised.
CRASHED = "crashed"
# Plain autocast, and a scaler that has no floor to speak of, as torch's own has none.
EMPTY_MAP = {"schema": 1, "scaler": {"min_scale": 2.0**-16}}
# The label of a planted fault in a configuration that fails without it, where its own harm cannot be measured.
FAILS_ANYWAY = "fails anyway"


@dataclass(frozen=True)
class Outcome:
    """One scan of one configuration, beside its label. `errors` describes the error findings, or the exception."""

    name: str
    seed: int
    label: str
    verdict: str
    codes: list[str]
    errors: list[str]
    # The module that the first error names.
    blamed: str | None
    seconds: float
    planted: Planted | None = None

    @property
    def crashed(self) -> bool:
        return self.verdict == CRASHED

    @property
    def is_false_alarm(self) -> bool:
        # A labelled configuration has learnt in FP32, so `broken-in-fp32` is as wrong as `broken`.
        return self.planted is None and self.label == "trains" and self.verdict in ("broken", "broken-in-fp32")

    @property
    def is_miss(self) -> bool:
        return self.label == "fails" and self.result != "broken"

    @property
    def result(self) -> str:
        """The verdict, unless it is `broken` for something other than the planted fault."""
        is_misplaced = self.planted is not None and self.verdict == "broken" and self.blamed != self.planted.module
        return "misplaced" if is_misplaced else self.verdict

    def __str__(self) -> str:
        codes = " ".join(self.codes) or "-"
        return f"{self.name:<52} {self.seed:>2}  {self.label:<12}  {self.result:<14}  {codes:<24} {self.seconds:5.1f} s"


def all_configurations() -> list[Configuration]:
    modules = [importlib.import_module(f"benchmarks.sweep.{library}_models") for library in LIBRARIES]
    return [configuration for module in modules for configuration in module.CONFIGURATIONS]


def label_for(configuration: Configuration, relabel: bool) -> Label:
    """The stored label, after measuring and storing it if it is missing or asked for again."""
    labels = load_labels()
    if relabel or configuration.name not in labels:
        label = labels[configuration.name] = measure_label(configuration)
        save_labels(labels)
        print(f"labelled {configuration.name}: {label.label} ({label.reason or f'gap {label.gap}'})", flush=True)
    return labels[configuration.name]


def run_scan(configuration: Configuration, seed: int, label: str, planted: Planted | None = None) -> Outcome:
    model, batches = configuration.build(seed)
    start = time.perf_counter()
    try:
        # The labels come from the CPU's emulation of CUDA, so the scans use it too.
        # A planted fault is scanned under an empty map, which spares the second scan, in bfloat16.
        report = fp16doctor.scan(
            model, batches, configuration.loss, seed=seed, device="cpu", precision_map=planted and EMPTY_MAP
        )
    except Exception as error:
        verdict, codes, errors, blamed = CRASHED, [], [describe_error(error)], None
    else:
        verdict = report.verdict
        codes = sorted({finding.code for finding in report.findings})
        faults = [finding for finding in report.findings if finding.severity == "error"]
        errors = [f"{one.code} in {one.module or 'the loss or the root module'}: {one.message}" for one in faults]
        blamed = faults[0].module if faults else None
    seconds = time.perf_counter() - start
    return Outcome(configuration.name, seed, label, verdict, codes, errors, blamed, seconds, planted)


def scans_of(configuration: Configuration, seeds: list[int], kinds: list[str], relabel: bool) -> Iterator[Outcome]:
    """The configuration as it is, with each seed, and then with each kind of fault planted in it."""
    label = label_for(configuration, relabel).label
    for seed in seeds:
        yield run_scan(configuration, seed, label)
    for kind in kinds:
        planted = plant(configuration, kind)
        planted_label = measure_harm(configuration, planted.configuration) if label == "trains" else FAILS_ANYWAY
        yield run_scan(planted.configuration, PLANTED_SEED, planted_label, planted)


def print_totals(outcomes: list[Outcome]) -> None:
    print(f"\n{len(outcomes)} scans in {sum(outcome.seconds for outcome in outcomes):.0f} s")
    rows = Counter((one.planted.kind if one.planted else "as it is", one.label, one.result) for one in outcomes)
    for (kind, label, result), count in sorted(rows.items()):
        print(f"  {kind:<16}  {label:<12}  {result:<14}  {count:>3}")
    groups = {
        "crashes": [outcome for outcome in outcomes if outcome.crashed],
        "false alarms (trains, called broken)": [outcome for outcome in outcomes if outcome.is_false_alarm],
        "misses (fails, and is not broken at its fault)": [outcome for outcome in outcomes if outcome.is_miss],
    }
    for title, group in groups.items():
        print(f"\n{title}: {len(group)}")
        for outcome in group:
            print(f"  {outcome.name}, seed {outcome.seed}: {outcome.result}")
            for error in outcome.errors:
                print(f"    {error}")


def main() -> int:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.sweep", description=sweep.__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("filters", nargs="*", help="run the configurations whose name contains any of these")
    parser.add_argument("--seeds", nargs="*", type=int, default=[0, 1, 2], help="scan with each (default: 0 1 2)")
    parser.add_argument("--plant", nargs="*", choices=FAULTS, default=list(FAULTS), help="plant each (default: all)")
    parser.add_argument("--relabel", action="store_true", help="measure the labels again before scanning")
    arguments = parser.parse_args()

    # The libraries' deprecation notices would break up the table.
    warnings.simplefilter("ignore")
    configurations = all_configurations()
    for text in arguments.filters:
        if not any(text in configuration.name for configuration in configurations):
            parser.error(f"no configuration's name contains {text!r}")
    filters = arguments.filters or [""]
    chosen = [configuration for configuration in configurations if any(text in configuration.name for text in filters)]

    print(f"fp16doctor {fp16doctor.__version__} from {Path(fp16doctor.__file__).parent}", flush=True)
    outcomes = []
    for configuration in chosen:
        for outcome in scans_of(configuration, arguments.seeds, arguments.plant, arguments.relabel):
            outcomes.append(outcome)
            print(outcome, flush=True)
    print_totals(outcomes)
    return int(any(outcome.crashed or outcome.is_false_alarm for outcome in outcomes))


if __name__ == "__main__":
    sys.exit(main())
