"""A diffusers UNet under Accelerate, with an EMA and a sample. With --overflow, a first convolution overflows."""

import sys

import torch
from accelerate import Accelerator
from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel
from diffusers.training_utils import EMAModel

torch.manual_seed(0)
accelerator = Accelerator(mixed_precision="fp16", gradient_accumulation_steps=2)
unet = UNet2DModel(
    sample_size=8,
    layers_per_block=1,
    block_out_channels=(8, 16),
    norm_num_groups=4,
    down_block_types=("DownBlock2D", "AttnDownBlock2D"),
    up_block_types=("AttnUpBlock2D", "UpBlock2D"),
)
if "--overflow" in sys.argv:
    unet.down_blocks[0].resnets[0].conv1.weight.data *= 2e5
noising = DDPMScheduler(num_train_timesteps=100)
average = EMAModel(unet.parameters())
optimizer = torch.optim.AdamW(unet.parameters(), 1e-3)
loader = torch.utils.data.DataLoader(torch.rand(32, 3, 8, 8) * 2 - 1, batch_size=4)
unet, optimizer, loader = accelerator.prepare(unet, optimizer, loader)
average.to(accelerator.device)

losses = []
for images in loader:
    noise = torch.randn_like(images)
    times = torch.randint(100, (len(images),), device=images.device)
    with accelerator.accumulate(unet):
        loss = torch.nn.functional.mse_loss(unet(noising.add_noise(images, noise, times), times).sample, noise)
        accelerator.backward(loss)
        if accelerator.sync_gradients:
            accelerator.clip_grad_norm_(unet.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    if accelerator.sync_gradients:
        average.step(unet.parameters())
    losses.append(loss.item())
print("losses", *losses)

average.copy_to(unet.parameters())
pipeline = DDPMPipeline(accelerator.unwrap_model(unet), noising)
generator = torch.Generator(accelerator.device).manual_seed(0)
print("sampled", pipeline(generator=generator, num_inference_steps=2, output_type="np").images.mean())
