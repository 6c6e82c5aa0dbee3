"""Peak memory of scan and tune on a frozen FP16 model under LoRA, beside its weights and its own training step.

The model is a Llama with random weights and a large tied vocabulary, the hardest shape to widen. One layer overflows,
so that a fault is placed and a map found. Each row runs in a fresh process, and counts from after the imports.
"""

import importlib
import multiprocessing
import resource
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import peft
import psutil
import torch
import transformers

import fp16doctor

SIZES = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 20, "num_attention_heads": 16}
VOCABULARY = 100_000
LAZY_IMPORTS = ("fp16doctor.api", "fp16doctor.tuning.tuner", "transformers.models.llama.modeling_llama")


def build():
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**SIZES, vocab_size=VOCABULARY, tie_word_embeddings=True, use_cache=False)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float16)
    model.model.layers[5].mlp.down_proj.weight.data *= 1e5
    return peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj", "v_proj"]))


def loss(model, tokens):
    return model(input_ids=tokens, labels=tokens).loss


def train(length):
    """As a script."""
    model, scaler = build(), torch.amp.GradScaler("cuda")
    optimizer = torch.optim.AdamW(weight for weight in model.parameters() if weight.requires_grad)
    for tokens in torch.randint(VOCABULARY, (4, 1, length)):
        optimizer.zero_grad()
        with torch.autocast("cuda"):
            value = loss(model, tokens)
        scaler.scale(value).backward()
        scaler.step(optimizer)
        scaler.update()


def scan_script(length):
    """The verdict and the peak of the worker, in which the script runs."""
    command = [sys.executable, "-m", "fp16doctor", "scan", __file__, "--script", "--steps", "2", "--", str(length)]
    with tempfile.TemporaryDirectory() as folder:
        verdict = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False).stdout.split()[0]
    return verdict, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss


def measure(job, length):
    for name in LAZY_IMPORTS:
        importlib.import_module(name)
    before, model = psutil.Process().memory_info().rss, build()
    batches, started = list(torch.randint(VOCABULARY, (4, 1, length))), time.perf_counter()
    if job == "training step":
        with fp16doctor.apply(model, emulate_cuda=True).autocast():
            value = loss(model, batches[0])
        value.backward()
        outcome = ""
    elif job == "scan train.py":
        outcome, of_worker = scan_script(length)
    else:
        result = getattr(fp16doctor, job)(model, batches, loss, steps=2, device="cpu")
        outcome = result.verdict if job == "scan" else list(result.map.modules)
    peak = (of_worker if job == "scan train.py" else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss) * 1024 - before
    weights = sum(weight.nbytes for weight in model.parameters())
    memory = f"{peak / 1e9:.2f} GB, {peak / weights:.2f}× {weights / 1e9:.2f} GB of weights"
    return f"{job:14} {length:4} tokens  {memory}  {time.perf_counter() - started:.0f} s  {outcome}"


if __name__ == "__main__" and sys.argv[1:]:
    train(int(sys.argv[1]))
elif __name__ == "__main__":
    for row in (("scan train.py", 16), ("scan", 16), ("tune", 16), ("training step", 512)):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            print(process.submit(measure, *row).result(), flush=True)
