"""Lightning: LightningModules, run through `training_step` with no Trainer attached."""

import copy

import lightning
import torch
import torch.nn.functional as F
import torchmetrics
from torch import nn

from benchmarks.sweep.configuration import Configuration

CLASSES = 10
PIXELS = 16 * 16


def mlp(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, outputs))


class ImageClassifier(lightning.LightningModule):
    """A small CNN that saves its hyperparameters and logs a metric object."""

    def __init__(self, width=16, label_smoothing=0.1):
        super().__init__()
        self.save_hyperparameters()
        self.features = nn.Sequential(
            nn.Conv2d(1, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU(), nn.MaxPool2d(2)
        )
        self.head = nn.Sequential(nn.Flatten(), nn.Dropout(0.25), nn.Linear(width * PIXELS // 4, CLASSES))
        self.accuracy = torchmetrics.Accuracy(task="multiclass", num_classes=CLASSES)

    def forward(self, images):
        return self.head(self.features(images))

    def training_step(self, batch, batch_idx):
        images, labels = batch
        logits = self(images)
        loss = F.cross_entropy(logits, labels, label_smoothing=self.hparams.label_smoothing)
        self.accuracy(logits, labels)
        self.log_dict({"train_loss": loss, "train_accuracy": self.accuracy}, prog_bar=True)
        return loss


class Forecaster(lightning.LightningModule):
    """An LSTM with a Gaussian head, which keeps each step's loss in a list for the end of the epoch."""

    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(1, 32, num_layers=2, batch_first=True)
        self.head = nn.Linear(32, 2)
        self.training_step_outputs = []

    def training_step(self, batch, batch_idx):
        mean, spread = self.head(self.lstm(batch[:, :-1])[0]).chunk(2, dim=-1)
        loss = -torch.distributions.Normal(mean, F.softplus(spread)).log_prob(batch[:, 1:]).mean()
        self.training_step_outputs.append(loss.detach())
        return loss


class VariationalAutoencoder(lightning.LightningModule):
    """The textbook VAE, with binary cross-entropy on the output of a sigmoid."""

    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = mlp(PIXELS, 2 * 8), mlp(8, PIXELS)

    def training_step(self, batch, batch_idx):
        pixels = batch[0].flatten(1)
        mean, log_variance = self.encoder(pixels).chunk(2, dim=1)
        latent = mean + torch.randn_like(mean) * torch.exp(0.5 * log_variance)
        reconstruction = F.binary_cross_entropy(self.decoder(latent).sigmoid(), pixels, reduction="sum")
        divergence = -0.5 * torch.sum(1 + log_variance - mean.pow(2) - log_variance.exp())
        self.log("divergence", divergence)
        return (reconstruction + divergence) / len(pixels)


class SimCLR(lightning.LightningModule):
    """Contrastive learning, with each view's similarity to itself masked by a large negative number."""

    def __init__(self, temperature=0.1):
        super().__init__()
        self.save_hyperparameters()
        self.encoder = mlp(PIXELS, 32)

    def training_step(self, batch, batch_idx):
        embeddings = F.normalize(self.encoder(torch.cat(batch)), dim=1)
        similarity = embeddings @ embeddings.T / self.hparams.temperature
        similarity.masked_fill_(torch.eye(len(similarity), dtype=torch.bool, device=self.device), -1e9)
        other_view = torch.arange(len(similarity), device=self.device).roll(len(similarity) // 2)
        return F.cross_entropy(similarity, other_view)


class MoCo(lightning.LightningModule):
    """Its step moves a momentum encoder's weights, and writes to a queue that is a buffer."""

    def __init__(self, momentum=0.99, temperature=0.2):
        super().__init__()
        self.save_hyperparameters()
        self.encoder = mlp(PIXELS, 32)
        self.momentum_encoder = copy.deepcopy(self.encoder).requires_grad_(False)
        self.register_buffer("queue", F.normalize(torch.randn(32, 32), dim=1))

    @torch.no_grad()
    def encode_keys(self, views):
        for average, weight in zip(self.momentum_encoder.parameters(), self.encoder.parameters(), strict=True):
            average.lerp_(weight, 1 - self.hparams.momentum)
        return F.normalize(self.momentum_encoder(views), dim=1)

    def training_step(self, batch, batch_idx):
        queries, keys = F.normalize(self.encoder(batch[0]), dim=1), self.encode_keys(batch[1])
        positives, negatives = (queries * keys).sum(dim=1, keepdim=True), queries @ self.queue.clone().T
        logits = torch.cat([positives, negatives], dim=1) / self.hparams.temperature
        self.queue.copy_(torch.cat([keys, self.queue[: -len(keys)]]))
        return F.cross_entropy(logits, torch.zeros(len(logits), dtype=torch.long, device=self.device))


def image_batch():
    return (torch.rand(16, 1, 16, 16) < 0.2).float(), torch.randint(CLASSES, (16,))


def series_batch():
    phases = 6 * torch.rand(8, 1, 1)
    return torch.sin(phases + 0.3 * torch.arange(24.0)[:, None]) + 0.1 * torch.randn(8, 24, 1)


def two_views_batch():
    pixels = torch.randn(16, PIXELS)
    return [pixels + torch.randn_like(pixels) for _ in range(2)]


def training_step(model, batch):
    return model.training_step(batch, 0)


CONFIGURATIONS = [
    Configuration("lightning/classifier", ImageClassifier, image_batch, training_step),
    Configuration("lightning/lstm-forecaster", Forecaster, series_batch, training_step),
    Configuration("lightning/vae-bce", VariationalAutoencoder, image_batch, training_step),
    Configuration("lightning/simclr", SimCLR, two_views_batch, training_step),
    Configuration("lightning/moco", MoCo, two_views_batch, training_step),
]
