"""Fine-tunes flan-t5-small in FP16, in an ordinary loop.

fp16doctor scan examples/flan_t5.py
fp16doctor tune
python examples/finetune_t5.py           # under the map: the loss falls
python examples/finetune_t5.py --plain   # plain autocast: NaN
python examples/finetune_t5.py --catch   # no map: the layers at fault move to FP32 as they fail
"""

import argparse
import itertools

import torch
from flan_t5 import batches, build_model

import fp16doctor

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--map", default="precision_map.json")
parser.add_argument("--plain", action="store_true")
parser.add_argument("--catch", action="store_true")
parser.add_argument("--steps", type=int, default=24)
options = parser.parse_args()

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
model = build_model().to(device).train()
optimizer = torch.optim.AdamW(model.parameters(), 2e-4, fused=True)
precision_map = None if options.plain or options.catch else options.map
precision = fp16doctor.apply(model, precision_map, catch=options.catch, emulate_cuda=device == "cpu")

for step, batch in enumerate(itertools.islice(batches(), options.steps)):
    optimizer.zero_grad()
    with precision.autocast():
        loss = model(**{key: value.to(device) for key, value in batch.items()}).loss
    precision.scaler.scale(loss).backward()
    precision.scaler.step(optimizer)
    precision.scaler.update()
    print(f"step {step:2}  loss {loss.item():.3f}  skipped {precision.stats()['skipped_steps']}")
