"""An Ultralytics detector, trained on drawn squares. With --overflow, its third convolution overflows FP16."""

import random
import sys
from pathlib import Path

import yaml
from PIL import Image, ImageDraw
from ultralytics import YOLO
from ultralytics.utils import USER_CONFIG_DIR

NETWORK = {
    "nc": 1,
    "backbone": [[-1, 1, "Conv", [width, 3, 2]] for width in (8, 16, 16, 16)],
    "head": [[[2, 3], 1, "Detect", ["nc"]]],
}

random.seed(0)
for kind in ("images", "labels"):
    Path("squares", kind).mkdir(parents=True, exist_ok=True)
for index in range(16):
    x, y = random.randint(12, 52), random.randint(12, 52)
    image = Image.frombytes("RGB", (64, 64), random.randbytes(64 * 64 * 3))
    ImageDraw.Draw(image).rectangle((x - 10, y - 10, x + 10, y + 10), "red")
    image.save(f"squares/images/{index}.png")
    Path(f"squares/labels/{index}.txt").write_text(f"0 {x / 64} {y / 64} {20 / 64} {20 / 64}")
data = {"path": str(Path("squares").resolve()), "train": "images", "val": "images", "names": ["square"]}
Path("squares.yaml").write_text(yaml.safe_dump(data))
Path("detector.yaml").write_text(yaml.safe_dump(NETWORK))
# Nothing is plotted, and without this file a font would be downloaded.
(USER_CONFIG_DIR / "Arial.ttf").touch()


def plant_overflow(trainer):
    for network in (trainer.model, trainer.ema.ema):
        network.model[1].bn.weight.data *= 100
        network.model[2].conv.weight.data *= 3000


losses = []
model = YOLO("detector.yaml")
if "--overflow" in sys.argv:
    model.add_callback("on_train_start", plant_overflow)
model.add_callback("on_train_batch_end", lambda trainer: losses.append(trainer.loss.item()))
model.train(
    data="squares.yaml", epochs=2, imgsz=64, batch=4, nbs=4, workers=0, plots=False, project=Path("out").resolve()
)
print("losses", *losses)
