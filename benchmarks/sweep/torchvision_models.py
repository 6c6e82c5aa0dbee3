"""torchvision: classification, segmentation and detection."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from torchvision import models
from torchvision.models import detection, segmentation
from torchvision.models.detection import faster_rcnn, keypoint_rcnn, mask_rcnn, ssdlite
from torchvision.models.detection.anchor_utils import AnchorGenerator, DefaultBoxGenerator
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.models.feature_extraction import create_feature_extractor
from torchvision.ops import Conv2dNormActivation, MultiScaleRoIAlign

from benchmarks.sweep.configuration import Configuration

CLASSES = 5
KEYPOINTS = 4
IMAGE_SIZE = 64
FPN_CHANNELS = 32
RESIZE = {"min_size": IMAGE_SIZE, "max_size": IMAGE_SIZE}


def classification_batch(size=32):
    return torch.randn(8, 3, size, size), torch.randint(CLASSES, (8,))


def classification_loss(model, batch):
    images, labels = batch
    return F.cross_entropy(model(images), labels)


def convnext():
    stages = [models.convnext.CNBlockConfig(*stage) for stage in [(16, 32, 1), (32, 64, 2), (64, None, 1)]]
    return models.ConvNeXt(stages, stochastic_depth_prob=0.1, num_classes=CLASSES)


def vit():
    return models.VisionTransformer(32, 8, num_layers=2, num_heads=2, hidden_dim=32, mlp_dim=64, num_classes=CLASSES)


def swin_v2():
    return models.SwinTransformer(
        patch_size=[4, 4],
        embed_dim=16,
        depths=[2, 2],
        num_heads=[2, 4],
        window_size=[4, 4],
        num_classes=CLASSES,
        block=models.swin_transformer.SwinTransformerBlockV2,
        downsample_layer=models.swin_transformer.PatchMergingV2,
    )


def small_backbone():
    """Four stages, with strides 2, 4, 8 and 16."""
    widths = [(3, 16), (16, 16), (16, 32), (32, 64)]
    return nn.Sequential(*(Conv2dNormActivation(before, after, stride=2) for before, after in widths))


def lraspp():
    return segmentation.lraspp_mobilenet_v3_large(weights_backbone=None, num_classes=CLASSES)


def deeplabv3():
    backbone = create_feature_extractor(small_backbone(), {"2": "aux", "3": "out"})
    head, auxiliary_head = segmentation.deeplabv3.DeepLabHead(64, CLASSES), segmentation.fcn.FCNHead(32, CLASSES)
    return segmentation.DeepLabV3(backbone, head, auxiliary_head)


def segmentation_batch():
    masks = torch.randint(CLASSES, (4, 2, 2)).repeat_interleave(24, 1).repeat_interleave(24, 2)
    masks[:, 0] = 255
    return torch.randn(4, 3, 48, 48), masks


def segmentation_loss(model, batch):
    images, masks = batch
    weights = {"out": 1.0, "aux": 0.5}
    return sum(
        weights[name] * F.cross_entropy(logits, masks, ignore_index=255) for name, logits in model(images).items()
    )


def fpn_backbone():
    """Three levels, with strides 8, 16 and 32."""
    return BackboneWithFPN(small_backbone(), {"2": "0", "3": "1"}, [32, 64], FPN_CHANNELS)


def anchors(aspect_ratios=(0.5, 1.0, 2.0), sizes=(16, 32, 48)):
    return AnchorGenerator([(size,) for size in sizes], [aspect_ratios] * len(sizes))


def roi_pool(size):
    return MultiScaleRoIAlign(["0", "1"], output_size=size, sampling_ratio=2)


def rcnn_options():
    return RESIZE | {
        "rpn_anchor_generator": anchors(),
        "rpn_pre_nms_top_n_train": 100,
        "rpn_post_nms_top_n_train": 50,
        "box_roi_pool": roi_pool(5),
        "box_head": faster_rcnn.TwoMLPHead(FPN_CHANNELS * 5 * 5, 64),
        "box_predictor": faster_rcnn.FastRCNNPredictor(64, CLASSES),
        "box_batch_size_per_image": 32,
    }


def faster_rcnn_model():
    return detection.FasterRCNN(fpn_backbone(), **rcnn_options())


def mask_rcnn_model():
    return detection.MaskRCNN(
        fpn_backbone(),
        mask_roi_pool=roi_pool(7),
        mask_head=mask_rcnn.MaskRCNNHeads(FPN_CHANNELS, (32, 32), dilation=1),
        mask_predictor=mask_rcnn.MaskRCNNPredictor(32, 32, CLASSES),
        **rcnn_options(),
    )


def keypoint_rcnn_model():
    return detection.KeypointRCNN(
        fpn_backbone(),
        keypoint_roi_pool=roi_pool(7),
        keypoint_head=keypoint_rcnn.KeypointRCNNHeads(FPN_CHANNELS, (32, 32)),
        keypoint_predictor=keypoint_rcnn.KeypointRCNNPredictor(32, KEYPOINTS),
        **rcnn_options(),
    )


def retinanet():
    return detection.RetinaNet(fpn_backbone(), CLASSES, anchor_generator=anchors(), **RESIZE)


def fcos():
    # FCOS has one anchor a cell, whose size is the level's stride.
    return detection.FCOS(fpn_backbone(), CLASSES, anchor_generator=anchors((1.0,), (8, 16, 32)), **RESIZE)


def ssd():
    backbone = fpn_backbone()
    backbone.out_channels = [FPN_CHANNELS] * 3
    return detection.ssd.SSD(backbone, DefaultBoxGenerator([[2]] * 3), (IMAGE_SIZE, IMAGE_SIZE), CLASSES)


def ssdlite_model():
    model = ssdlite.ssdlite320_mobilenet_v3_large(weights_backbone=None, num_classes=CLASSES)
    model.transform.fixed_size = (96, 96)
    return model


def detection_target(count):
    corners, sides = torch.rand(count, 2) * 28, 14 + torch.rand(count, 2) * 20
    boxes = torch.cat([corners, corners + sides], dim=1)
    masks = torch.zeros(count, IMAGE_SIZE, IMAGE_SIZE, dtype=torch.uint8)
    for mask, (left, top, right, bottom) in zip(masks, boxes.int().tolist(), strict=True):
        mask[top + 3 : bottom - 3, left + 3 : right - 3] = 1
    points = corners[:, None] + torch.rand(count, KEYPOINTS, 2) * sides[:, None]
    keypoints = torch.cat([points, torch.ones(count, KEYPOINTS, 1)], dim=2)
    return {"boxes": boxes, "labels": torch.randint(1, CLASSES, (count,)), "masks": masks, "keypoints": keypoints}


def detection_batch(images=2):
    targets = [detection_target(count=2 + index % 2) for index in range(images)]
    return [torch.rand(3, IMAGE_SIZE, IMAGE_SIZE) for _ in targets], targets


def detection_loss(model, batch):
    images, targets = batch
    return sum(model(images, targets).values())


CONFIGURATIONS = [
    Configuration(
        "torchvision/resnet18", partial(models.resnet18, num_classes=CLASSES), classification_batch, classification_loss
    ),
    Configuration(
        "torchvision/mobilenet-v3",
        partial(models.mobilenet_v3_small, num_classes=CLASSES),
        partial(classification_batch, size=64),
        classification_loss,
    ),
    Configuration("torchvision/convnext", convnext, classification_batch, classification_loss),
    Configuration("torchvision/vit", vit, classification_batch, classification_loss),
    Configuration("torchvision/swin-v2", swin_v2, classification_batch, classification_loss),
    Configuration("torchvision/lraspp", lraspp, segmentation_batch, segmentation_loss),
    Configuration("torchvision/deeplabv3", deeplabv3, segmentation_batch, segmentation_loss),
    Configuration("torchvision/faster-rcnn", faster_rcnn_model, detection_batch, detection_loss),
    Configuration("torchvision/mask-rcnn", mask_rcnn_model, detection_batch, detection_loss),
    Configuration("torchvision/keypoint-rcnn", keypoint_rcnn_model, detection_batch, detection_loss),
    # At 1e-3 its loss oscillates, and two FP32 runs that differ only by rounding end far apart.
    Configuration("torchvision/retinanet", retinanet, detection_batch, detection_loss, learning_rate=3e-4),
    Configuration("torchvision/fcos", fcos, detection_batch, detection_loss),
    Configuration("torchvision/ssd", ssd, detection_batch, detection_loss),
    Configuration("torchvision/ssdlite", ssdlite_model, partial(detection_batch, images=4), detection_loss),
]
