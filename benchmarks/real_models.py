"""Scans pretrained models, each in its own process, and prints a Markdown table. Arguments replace the list."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from fp16doctor.records.quantities import percent, scale

REAL = Path(__file__).parents[1] / "tests" / "real"
MODELS = [
    "hf:distilbert/distilgpt2",
    "hf:HuggingFaceTB/SmolLM2-135M-Instruct",
    "hf:FacebookAI/roberta-base",
    "hf:distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    str(REAL / "resnet50.py"),
    "hf:google/vit-base-patch16-224",
    str(REAL / "wav2vec2.py"),
    "hf:openai/whisper-tiny",
    str(REAL / "flan_t5.py"),
]


def row(target):
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "fp16doctor", "scan", target, "--json", "report.json"]
        process = subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        gigabytes = os.wait4(process.pid, 0)[2].ru_maxrss / 2**20
        report = json.loads(Path(folder, "report.json").read_text())
    codes = sorted({each["code"] for each in report["findings"] if each["severity"] != "note"})
    start, error = report["loss_scale"], report["gradient_error"]
    cells = [Path(target).stem, f"{report['verdict']} {' '.join(codes)}".strip()]
    cells += [scale(start["suggested"]) if start else "none", percent(error) if error else ""]
    return "| " + " | ".join([*cells, f"{report['run']['seconds']:.0f} s", f"{gigabytes:.1f} GB"]) + " |"


if __name__ == "__main__":
    print("| model | verdict | starting scale | gradient error | time | peak memory |\n|---|---|---|---|---|---|")
    for model in sys.argv[1:] or MODELS:
        print(row(model), flush=True)
