"""Has a Transformers model generate with its KV cache: freely in FP32, and along FP32's tokens in any other run."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fp16doctor.records.profile import Generation
from fp16doctor.torch_support import private

_NEW_TOKENS = 12
_NO_TOKEN = 2**31 - 1


def prompts_in(model: Any, batch: Any) -> dict[str, Tensor] | None:
    """The batch's tokens as arguments for `generate`. None unless the model generates from tokens."""
    if (
        not callable(getattr(model, "can_generate", None))
        or not model.can_generate()
        or model.main_input_name != "input_ids"
    ):
        return None
    tokens = batch.get("input_ids") if isinstance(batch, Mapping) else batch
    if not isinstance(tokens, Tensor) or tokens.dim() != 2 or tokens.is_floating_point():
        return None
    mask = batch.get("attention_mask") if isinstance(batch, Mapping) else None
    mask = torch.ones_like(tokens) if mask is None else mask
    if model.config.is_encoder_decoder:
        return {"input_ids": tokens, "attention_mask": mask}
    # A decoder goes on from its last column, so the padding moves to the left.
    order = mask.argsort(dim=1, stable=True)
    room = max((getattr(model.config, "max_position_embeddings", None) or math.inf) - _NEW_TOKENS, 1)
    start = int(max(tokens.shape[1] - room, 0))
    return {"input_ids": tokens.gather(1, order)[:, start:], "attention_mask": mask.gather(1, order)[:, start:]}


def generate(model: Any, prompts: dict[str, Tensor], forced: Tensor | None) -> tuple[Tensor, Tensor]:
    """Generate greedily, or along the `forced` tokens. Gives the new tokens, and the model's own logits at each.

    No token ends a row, so all rows are equally long.
    """
    import transformers

    chosen: list[Tensor] = []

    def choose(_: Tensor, scores: Tensor) -> Tensor:
        token = scores.nan_to_num(-math.inf).argmax(-1) if forced is None else forced[:, len(chosen)]
        chosen.append(token)
        return torch.zeros_like(scores).scatter_(1, token[:, None], 1.0)

    # The model's own settings may sample, search with beams or stop early.
    config = transformers.GenerationConfig(
        max_new_tokens=_NEW_TOKENS,
        do_sample=False,
        num_beams=1,
        use_cache=True,
        eos_token_id=_NO_TOKEN,
        pad_token_id=0,
        output_logits=True,
        return_dict_in_generate=True,
        decoder_start_token_id=model.generation_config.decoder_start_token_id,
    )
    result = model.generate(**prompts, generation_config=config, logits_processor=[choose])
    return torch.stack(chosen, 1), torch.stack(result.logits, 1)


def compare(logits: Tensor, wanted: Tensor) -> Generation:
    """How often these logits pick the token that the `wanted` ones do, and their mean KL divergence."""
    with private.without_modes():
        got, wanted = logits.float().log_softmax(-1), wanted.to(logits.device).float().log_softmax(-1)
        is_finite = ~got.isnan().any(-1)
        terms = torch.where(wanted.exp() > 0, wanted.exp() * (wanted - got), 0.0)
        agrees = is_finite & (got.argmax(-1) == wanted.argmax(-1))
        agreement, divergence = torch.stack([agrees.float().mean(), terms.sum(-1).mean()]).tolist()
    return Generation(agrees.numel(), agreement, math.inf if math.isnan(divergence) else max(divergence, 0.0))


def pooled(parts: Sequence[Generation]) -> Generation | None:
    """The mean over several batches, weighted by their tokens. None if there are none."""
    if not (tokens := sum(part.tokens for part in parts)):
        return None
    agreement = sum(part.agreement * part.tokens for part in parts) / tokens
    return Generation(tokens, agreement, sum(part.kl_divergence * part.tokens for part in parts) / tokens)
