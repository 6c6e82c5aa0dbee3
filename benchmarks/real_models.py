"""Scans pretrained models in FP16 and in bfloat16, and prints a Markdown table. Arguments replace the list."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from fp16doctor.records.quantities import percent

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


STEPS = 3


def scanned(target, dtype):
    with tempfile.TemporaryDirectory() as folder:
        options = ["--dtype", dtype, "--steps", str(STEPS), "--json", "report.json"]
        subprocess.run([sys.executable, "-m", "fp16doctor", "scan", target, *options], cwd=folder, capture_output=True)
        return json.loads(Path(folder, "report.json").read_text())


def cells(report):
    codes = sorted({finding["code"] for finding in report["findings"] if finding["severity"] != "note"})
    error = report["gradient_error"]
    return [" ".join([report["verdict"], *codes]), percent(error) if error else ""]


if __name__ == "__main__":
    print("| model | FP16 | gradient error | bfloat16 | gradient error |\n|---|---|---|---|---|")
    for model in sys.argv[1:] or MODELS:
        row = [Path(model).stem, *cells(scanned(model, "fp16")), *cells(scanned(model, "bf16"))]
        print(f"| {' | '.join(row)} |", flush=True)
