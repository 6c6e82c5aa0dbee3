"""The sweep's command line. The package's docstring says how to run it."""

import argparse
import importlib
import sys
import time
import warnings
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import fp16doctor
from benchmarks import sweep
from benchmarks.sweep.configuration import Configuration
from benchmarks.sweep.labels import Label, describe_error, load_labels, measure_label, save_labels

LIBRARIES = ("torchvision", "timm", "diffusers", "transformers", "monai", "pyg", "torchmetrics", "lightning")
# Stands in for the verdict of a scan that raised.
CRASHED = "crashed"


@dataclass(frozen=True)
class Outcome:
    """One scan of one configuration, beside its label. `errors` describes the error findings, or the exception."""

    name: str
    seed: int
    label: str
    verdict: str
    codes: list[str]
    errors: list[str]
    seconds: float

    @property
    def crashed(self) -> bool:
        return self.verdict == CRASHED

    @property
    def is_false_alarm(self) -> bool:
        # A labelled configuration has learnt in FP32, so `broken-in-fp32` is as wrong as `broken`.
        return self.label == "trains" and self.verdict in ("broken", "broken-in-fp32")

    @property
    def is_miss(self) -> bool:
        return self.label == "fails" and self.verdict == "safe"

    def __str__(self) -> str:
        codes = " ".join(self.codes) or "-"
        return f"{self.name:<40} {self.seed:>4}  {self.label:<6}  {self.verdict:<14}  {codes:<24} {self.seconds:5.1f} s"


def all_configurations() -> list[Configuration]:
    modules = [importlib.import_module(f"benchmarks.sweep.{library}_models") for library in LIBRARIES]
    return [configuration for module in modules for configuration in module.CONFIGURATIONS]


def labels_for(configurations: list[Configuration], relabel: bool) -> dict[str, Label]:
    """The stored labels, after measuring and storing those that are missing or asked for again."""
    labels = load_labels()
    for configuration in configurations:
        if relabel or configuration.name not in labels:
            label = labels[configuration.name] = measure_label(configuration)
            save_labels(labels)
            print(f"labelled {configuration.name}: {label.label} ({label.reason or f'gap {label.gap}'})", flush=True)
    return labels


def run_scan(configuration: Configuration, seed: int, label: Label) -> Outcome:
    model, batches = configuration.build(seed)
    start = time.perf_counter()
    try:
        # The labels come from the CPU's emulation of CUDA, so the scans use it too.
        report = fp16doctor.scan(model, batches, configuration.loss, seed=seed, device="cpu")
    except Exception as error:
        verdict, codes, errors = CRASHED, [], [describe_error(error)]
    else:
        verdict = report.verdict
        codes = sorted({finding.code for finding in report.findings})
        errors = [
            f"{finding.code} in {finding.module or 'the loss or the root module'}: {finding.message}"
            for finding in report.findings
            if finding.severity == "error"
        ]
    return Outcome(configuration.name, seed, label.label, verdict, codes, errors, time.perf_counter() - start)


def print_totals(outcomes: list[Outcome]) -> None:
    print(f"\n{len(outcomes)} scans in {sum(outcome.seconds for outcome in outcomes):.0f} s")
    for (label, verdict), count in sorted(Counter((outcome.label, outcome.verdict) for outcome in outcomes).items()):
        print(f"  {label:<6}  {verdict:<14}  {count:>3}")
    groups = {
        "crashes": [outcome for outcome in outcomes if outcome.crashed],
        "false alarms (trains, called broken)": [outcome for outcome in outcomes if outcome.is_false_alarm],
        "misses (fails, called safe)": [outcome for outcome in outcomes if outcome.is_miss],
    }
    for title, group in groups.items():
        print(f"\n{title}: {len(group)}")
        for outcome in group:
            print(f"  {outcome.name}, seed {outcome.seed}")
            for error in outcome.errors:
                print(f"    {error}")


def main() -> int:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.sweep", description=sweep.__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("filters", nargs="*", help="run the configurations whose name contains any of these")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2], help="scan with each (default: 0 1 2)")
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
    labels = labels_for(chosen, arguments.relabel)
    outcomes = []
    for configuration in chosen:
        for seed in arguments.seeds:
            outcomes.append(run_scan(configuration, seed, labels[configuration.name]))
            print(outcomes[-1], flush=True)
    print_totals(outcomes)
    return int(any(outcome.crashed or outcome.is_false_alarm for outcome in outcomes))


if __name__ == "__main__":
    sys.exit(main())
