"""MONAI: segmentation with Dice losses, and registration, mostly on batches of MetaTensors."""

from functools import partial

import torch
import torch.nn.functional as F
from monai import losses, transforms
from monai.data import MetaTensor, list_data_collate
from monai.networks import nets

from benchmarks.sweep.configuration import Configuration

CLASSES = 3


def scan_and_label(shape):
    """A noisy image whose brightness follows its label, with a channel axis first."""
    coarse = torch.randint(CLASSES, (1, 1, *[4] * len(shape))).float()
    label = F.interpolate(coarse, size=shape)[0]
    return 100 * label + 30 * torch.randn(label.shape), label


def plain_batch(shape=(16, 16, 16)):
    images, labels = zip(*(scan_and_label(shape) for _ in range(2)), strict=True)
    return {"image": torch.stack(images) / 200, "label": torch.stack(labels)}


def meta_batch(shape=(16, 16, 16)):
    """What MONAI's DataLoader yields: MetaTensors, with an affine and a record of the transforms applied."""
    transform = transforms.Compose(
        [transforms.NormalizeIntensityd("image"), transforms.Flipd(["image", "label"], spatial_axis=0)]
    )
    samples = []
    for _ in range(2):
        image, label = (MetaTensor(values, affine=torch.eye(4)) for values in scan_and_label(shape))
        samples.append(transform({"image": image, "label": label}))
    return list_data_collate(samples)


def segmentation_loss(criterion):
    return lambda model, batch: criterion(model(batch["image"]), batch["label"])


def unet():
    return nets.UNet(3, 1, CLASSES, channels=(8, 16, 32), strides=(2, 2), num_res_units=2)


def segresnet():
    return nets.SegResNet(
        in_channels=1, out_channels=CLASSES, blocks_down=(1, 1, 1), blocks_up=(1, 1), dropout_prob=0.2
    )


def attention_unet():
    return nets.AttentionUnet(2, 1, CLASSES, channels=(8, 16, 32), strides=(2, 2))


def unetr():
    return nets.UNETR(1, CLASSES, img_size=32, feature_size=4, hidden_size=32, mlp_dim=64, num_heads=2, spatial_dims=2)


def dynunet():
    return nets.DynUNet(
        spatial_dims=2,
        in_channels=1,
        out_channels=CLASSES,
        kernel_size=[3, 3, 3, 3],
        strides=[1, 2, 2, 2],
        upsample_kernel_size=[2, 2, 2],
        filters=[8, 16, 24, 32],
        deep_supervision=True,
    )


def deep_supervision_loss(model, batch):
    criterion = losses.DiceCELoss(to_onehot_y=True, softmax=True, batch=True)
    outputs = model(batch["image"]).unbind(dim=1)
    return sum(0.5**depth * criterion(output, batch["label"]) for depth, output in enumerate(outputs))


def voxelmorph():
    backbone = nets.VoxelMorphUNet(
        2, in_channels=2, unet_out_channels=8, channels=(8, 8, 8, 8), final_conv_channels=(8,)
    )
    return nets.VoxelMorph(backbone, spatial_dims=2)


def registration_batch():
    fixed = meta_batch((32, 32))["image"]
    return {"fixed": fixed, "moving": fixed.roll(1, dims=-1)}


def registration_loss(model, batch):
    warped, displacement = model(batch["moving"], batch["fixed"])
    similarity = losses.LocalNormalizedCrossCorrelationLoss(spatial_dims=2, kernel_size=5)
    return similarity(warped, batch["fixed"]) + 0.5 * losses.BendingEnergyLoss()(displacement)


DICE = segmentation_loss(losses.DiceLoss(to_onehot_y=True, softmax=True))
DICE_CE = segmentation_loss(losses.DiceCELoss(to_onehot_y=True, softmax=True))
DICE_FOCAL = segmentation_loss(losses.DiceFocalLoss(to_onehot_y=True, softmax=True))
GENERALIZED_DICE = segmentation_loss(losses.GeneralizedDiceLoss(to_onehot_y=True, softmax=True))
meta_slices = partial(meta_batch, (32, 32))

CONFIGURATIONS = [
    Configuration("monai/unet-dice", unet, plain_batch, DICE),
    Configuration("monai/unet-dice-metatensor", unet, meta_batch, DICE),
    Configuration("monai/segresnet-dice-focal", segresnet, meta_batch, DICE_FOCAL),
    Configuration(
        "monai/attention-unet-generalized-dice", attention_unet, partial(plain_batch, (32, 32)), GENERALIZED_DICE
    ),
    Configuration("monai/unetr-dice-ce", unetr, meta_slices, DICE_CE),
    Configuration("monai/dynunet-deep-supervision", dynunet, meta_slices, deep_supervision_loss),
    Configuration("monai/voxelmorph", voxelmorph, registration_batch, registration_loss),
]
