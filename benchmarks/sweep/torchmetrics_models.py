"""TorchMetrics: metrics that are submodules of the model, and whose state changes in the training step."""

import torch
import torch.nn.functional as F
import torchmetrics
from torch import nn
from torchmetrics import classification, regression
from torchmetrics.image import PeakSignalNoiseRatio, StructuralSimilarityIndexMeasure

from benchmarks.sweep.configuration import Configuration

FEATURES = 16
CLASSES = 5


def mlp(outputs):
    return nn.Sequential(nn.Linear(FEATURES, 64), nn.ReLU(), nn.Linear(64, outputs))


class AccuracyClassifier(nn.Module):
    """Calls its metrics, which both updates them and computes the batch's value."""

    def __init__(self):
        super().__init__()
        self.net = mlp(CLASSES)
        self.accuracy = torchmetrics.Accuracy(task="multiclass", num_classes=CLASSES)
        self.mean_loss = torchmetrics.MeanMetric()

    def forward(self, features, labels):
        logits = self.net(features)
        loss = F.cross_entropy(logits, labels)
        self.accuracy(logits, labels)
        self.mean_loss(loss.detach())
        return loss


class CollectionClassifier(nn.Module):
    """Updates a MetricCollection, whose members come to share their state after the first batch."""

    def __init__(self):
        super().__init__()
        self.net = mlp(CLASSES)
        kinds = [
            classification.MulticlassPrecision,
            classification.MulticlassRecall,
            classification.MulticlassF1Score,
            classification.MulticlassConfusionMatrix,
        ]
        self.metrics = torchmetrics.MetricCollection([kind(CLASSES) for kind in kinds], prefix="train_")

    def forward(self, features, labels):
        logits = self.net(features)
        self.metrics.update(logits, labels)
        return F.cross_entropy(logits, labels)


class RankingClassifier(nn.Module):
    """Its metrics keep every prediction, in lists that grow with each step."""

    def __init__(self):
        super().__init__()
        self.net = mlp(1)
        self.auroc = classification.BinaryAUROC()
        self.calibration = classification.BinaryCalibrationError()

    def forward(self, features, labels):
        logits = self.net(features).squeeze(-1)
        self.auroc(logits, labels)
        self.calibration.update(logits.detach(), labels)
        return F.binary_cross_entropy_with_logits(logits, labels.float())


class Regressor(nn.Module):
    """Its metrics keep running sums and moments of the predictions."""

    def __init__(self):
        super().__init__()
        self.net = mlp(1)
        self.error = regression.MeanSquaredError()
        self.r2 = regression.R2Score()
        self.correlation = regression.PearsonCorrCoef()

    def forward(self, features, targets):
        predictions = self.net(features).squeeze(-1)
        for metric in (self.error, self.r2, self.correlation):
            metric(predictions, targets)
        return F.mse_loss(predictions, targets)


class Denoiser(nn.Module):
    """Trains on a metric: SSIM is part of its loss."""

    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 1, 3, padding=1))
        self.ssim = StructuralSimilarityIndexMeasure(data_range=1.0)
        self.psnr = PeakSignalNoiseRatio(data_range=1.0)

    def forward(self, noisy, clean):
        restored = noisy + self.net(noisy)
        self.psnr.update(restored.detach(), clean)
        return F.l1_loss(restored, clean) + 1 - self.ssim(restored, clean)


def multiclass_batch():
    features = torch.randn(32, FEATURES)
    return features, features[:, :CLASSES].argmax(dim=1)


def binary_batch():
    features = torch.randn(32, FEATURES)
    return features, (features[:, 0] > 0).long()


def regression_batch():
    features = torch.randn(32, FEATURES)
    return features, features[:, :4].sum(dim=1)


def denoising_batch():
    clean = F.interpolate(torch.rand(4, 1, 4, 4), size=24, mode="bilinear")
    return clean + 0.1 * torch.randn_like(clean), clean


def own_loss(model, batch):
    return model(*batch)


CONFIGURATIONS = [
    Configuration("torchmetrics/accuracy", AccuracyClassifier, multiclass_batch, own_loss),
    Configuration("torchmetrics/collection", CollectionClassifier, multiclass_batch, own_loss),
    Configuration("torchmetrics/auroc", RankingClassifier, binary_batch, own_loss),
    Configuration("torchmetrics/regression", Regressor, regression_batch, own_loss),
    Configuration("torchmetrics/ssim-loss", Denoiser, denoising_batch, own_loss),
]
