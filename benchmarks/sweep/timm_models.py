"""timm: convolutional networks and vision transformers, with timm's own losses and Mixup."""

from functools import partial

import timm
import torch
from timm.data import Mixup
from timm.loss import BinaryCrossEntropy, LabelSmoothingCrossEntropy, SoftTargetCrossEntropy

from benchmarks.sweep.configuration import Configuration

CLASSES = 10


def image_batch():
    return torch.randn(8, 3, 64, 64), torch.randint(CLASSES, (8,))


def mixup_batch():
    return Mixup(mixup_alpha=0.8, cutmix_alpha=1.0, num_classes=CLASSES)(*image_batch())


def classifier(name, architecture, criterion, make_batch=image_batch, **options):
    def loss(model, batch):
        images, targets = batch
        return criterion(model(images), targets)

    build_model = partial(timm.create_model, architecture, num_classes=CLASSES, **options)
    return Configuration(f"timm/{name}", build_model, make_batch, loss)


CONFIGURATIONS = [
    classifier("resnet-bce", "test_resnet", BinaryCrossEntropy(smoothing=0.1)),
    classifier("efficientnet", "test_efficientnet", LabelSmoothingCrossEntropy(), drop_rate=0.2, drop_path_rate=0.1),
    classifier("efficientnet-evonorm", "test_efficientnet_evos", LabelSmoothingCrossEntropy()),
    classifier("nfnet", "test_nfnet", LabelSmoothingCrossEntropy()),
    classifier(
        "convnext-v2", "convnextv2_atto", LabelSmoothingCrossEntropy(), depths=(1, 1, 2, 1), dims=(16, 32, 48, 64)
    ),
    classifier("vit-mixup", "test_vit", SoftTargetCrossEntropy(), mixup_batch, img_size=64, drop_path_rate=0.1),
    classifier(
        "eva02",
        "eva02_tiny_patch14_224",
        LabelSmoothingCrossEntropy(),
        img_size=64,
        patch_size=16,
        embed_dim=48,
        depth=2,
    ),
    classifier("xcit", "xcit_nano_12_p16_224", LabelSmoothingCrossEntropy(), img_size=64, embed_dim=64, depth=2),
]
