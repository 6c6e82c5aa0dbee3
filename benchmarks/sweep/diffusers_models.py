"""Diffusers: denoisers and autoencoders, with the losses of its training scripts."""

import torch
import torch.nn.functional as F
from diffusers import (
    AutoencoderKL,
    DDPMScheduler,
    DiTTransformer2DModel,
    FluxTransformer2DModel,
    UNet2DConditionModel,
    UNet2DModel,
    VQModel,
)
from diffusers.training_utils import compute_snr

from benchmarks.sweep.configuration import Configuration

SCHEDULER = DDPMScheduler(num_train_timesteps=1000)
AUTOENCODER_LAYOUT = {
    "block_out_channels": (16, 32),
    "down_block_types": ("DownEncoderBlock2D",) * 2,
    "up_block_types": ("UpDecoderBlock2D",) * 2,
    "norm_num_groups": 8,
}


def image_batch():
    """Smooth images in [-1, 1], which an autoencoder can learn to reproduce."""
    return F.interpolate(torch.rand(4, 3, 4, 4) * 2 - 1, size=16, mode="bilinear")


def latent_batch():
    return {"latents": torch.randn(4, 4, 8, 8), "text": torch.randn(4, 6, 32), "labels": torch.randint(10, (4,))}


def add_noise(clean):
    noise = torch.randn_like(clean)
    timesteps = torch.randint(SCHEDULER.config.num_train_timesteps, (len(clean),), device=clean.device)
    return SCHEDULER.add_noise(clean, noise, timesteps), noise, timesteps


def unet():
    return UNet2DModel(
        sample_size=16,
        block_out_channels=(16, 32),
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        norm_num_groups=8,
    )


def unet_loss(model, images):
    noisy, noise, timesteps = add_noise(images)
    return F.mse_loss(model(noisy, timesteps).sample.float(), noise)


def conditional_unet():
    return UNet2DConditionModel(
        sample_size=8,
        block_out_channels=(16, 32),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        layers_per_block=1,
        norm_num_groups=8,
        cross_attention_dim=32,
        attention_head_dim=2,
    )


def min_snr_loss(model, batch):
    noisy, noise, timesteps = add_noise(batch["latents"])
    predicted = model(noisy, timesteps, encoder_hidden_states=batch["text"]).sample
    snr = compute_snr(SCHEDULER, timesteps)
    errors = F.mse_loss(predicted.float(), noise, reduction="none").mean(dim=(1, 2, 3))
    return (errors * snr.clamp(max=5.0) / snr).mean()


def dit():
    return DiTTransformer2DModel(
        num_attention_heads=2, attention_head_dim=16, in_channels=4, num_layers=2, sample_size=8, num_embeds_ada_norm=10
    )


def dit_loss(model, batch):
    noisy, noise, timesteps = add_noise(batch["latents"])
    return F.mse_loss(model(noisy, timesteps, class_labels=batch["labels"]).sample.float(), noise)


def flux():
    return FluxTransformer2DModel(
        in_channels=4,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=32,
        pooled_projection_dim=32,
        axes_dims_rope=(4, 6, 6),
    )


def flow_matching_loss(model, batch):
    clean, text = batch["latents"].flatten(2).transpose(1, 2), batch["text"]
    noise, sigmas = torch.randn_like(clean), torch.randn(len(clean)).sigmoid()
    velocity = model(
        hidden_states=torch.lerp(clean, noise, sigmas[:, None, None]),
        encoder_hidden_states=text,
        pooled_projections=text.mean(dim=1),
        timestep=sigmas,
        img_ids=torch.cartesian_prod(torch.zeros(1), torch.arange(8.0), torch.arange(8.0)),
        txt_ids=torch.zeros(text.shape[1], 3),
    ).sample
    return F.mse_loss(velocity.float(), noise - clean)


def vae_loss(model, images):
    posterior = model.encode(images).latent_dist
    reconstruction = model.decode(posterior.sample()).sample
    return F.mse_loss(reconstruction.float(), images) + 1e-6 * posterior.kl().mean()


def vq_loss(model, images):
    output = model(images)
    return F.l1_loss(output.sample, images) + output.commit_loss


CONFIGURATIONS = [
    Configuration("diffusers/unet", unet, image_batch, unet_loss),
    Configuration("diffusers/unet-conditional", conditional_unet, latent_batch, min_snr_loss),
    Configuration("diffusers/dit", dit, latent_batch, dit_loss),
    Configuration("diffusers/flux", flux, latent_batch, flow_matching_loss),
    Configuration("diffusers/vae", lambda: AutoencoderKL(**AUTOENCODER_LAYOUT), image_batch, vae_loss),
    Configuration(
        "diffusers/vq-vae", lambda: VQModel(num_vq_embeddings=32, **AUTOENCODER_LAYOUT), image_batch, vq_loss
    ),
]
