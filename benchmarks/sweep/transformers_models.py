"""Transformers: text, detection, audio and image-text models, each with the loss that it computes itself."""

import torch
import transformers
from transformers import BatchEncoding

from benchmarks.sweep.configuration import Configuration

VOCABULARY = 128
TOKENS = 16
CLASSES = 4
LAYERS = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
SPECIAL_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
TEXT = LAYERS | SPECIAL_TOKENS | {"vocab_size": VOCABULARY}
ENCODER_DECODER = {
    "d_model": 32,
    "encoder_layers": 1,
    "decoder_layers": 2,
    "encoder_attention_heads": 4,
    "decoder_attention_heads": 4,
    "encoder_ffn_dim": 64,
    "decoder_ffn_dim": 64,
}


def padded_text():
    """Four sequences as a tokenizer returns them, of which three are padded."""
    lengths = torch.tensor([TOKENS, 13, 10, 8])
    mask = (torch.arange(TOKENS) < lengths[:, None]).long()
    tokens = torch.randint(4, VOCABULARY, mask.shape) * mask
    tokens[torch.arange(4), lengths - 1] = SPECIAL_TOKENS["eos_token_id"]
    return BatchEncoding({"input_ids": tokens, "attention_mask": mask})


def labels_of(text):
    return text.input_ids.masked_fill(text.attention_mask == 0, -100)


def causal_batch():
    batch = padded_text()
    batch["labels"] = labels_of(batch)
    return batch


def masked_batch():
    batch = padded_text()
    hidden = torch.rand(batch.input_ids.shape) < 0.3
    batch["labels"] = labels_of(batch).masked_fill(~hidden, -100)
    batch["input_ids"] = batch.input_ids.masked_fill(hidden, 3)
    return batch


def classification_batch():
    return {**padded_text(), "labels": torch.randint(CLASSES, (4,))}


def seq2seq_batch():
    return {**padded_text(), "labels": labels_of(padded_text())}


def detection_batch():
    def target(count):
        centres, sides = 0.3 + 0.4 * torch.rand(count, 2), 0.1 + 0.3 * torch.rand(count, 2)
        return {"class_labels": torch.randint(CLASSES, (count,)), "boxes": torch.cat([centres, sides], dim=1)}

    return {"pixel_values": torch.randn(2, 3, 64, 64), "labels": [target(2), target(3)]}


def waveform_batch():
    return {"input_values": torch.randn(2, 1600), "labels": torch.randint(1, VOCABULARY, (2, 8))}


def spectrogram_batch():
    return {"input_features": torch.randn(4, 16, 60), "labels": labels_of(padded_text())}


def image_text_batch():
    return {**padded_text(), "pixel_values": torch.randn(4, 3, 32, 32), "return_loss": True}


def own_loss(model, batch):
    return model(**batch).loss


def from_config(name, model_class, make_batch, **options):
    """A model built from its own config class, with `options` in place of the full-size defaults."""
    return Configuration(
        f"transformers/{name}", lambda: model_class(model_class.config_class(**options)), make_batch, own_loss
    )


def resnet_backbone(*stages):
    return transformers.ResNetConfig(
        embedding_size=16, hidden_sizes=[16, 16, 32, 32], depths=[1] * 4, layer_type="basic", out_indices=list(stages)
    )


CONFIGURATIONS = [
    from_config("bert", transformers.BertForMaskedLM, masked_batch, **TEXT),
    from_config(
        "deberta-v2",
        transformers.DebertaV2ForSequenceClassification,
        classification_batch,
        num_labels=CLASSES,
        relative_attention=True,
        pos_att_type=["p2c", "c2p"],
        position_buckets=8,
        pooler_hidden_size=32,
        **TEXT,
    ),
    from_config(
        "gpt2",
        transformers.GPT2LMHeadModel,
        causal_batch,
        n_embd=32,
        n_layer=2,
        n_head=4,
        vocab_size=VOCABULARY,
        attn_implementation="eager",
        **SPECIAL_TOKENS,
    ),
    from_config("llama", transformers.LlamaForCausalLM, causal_batch, num_key_value_heads=2, **TEXT),
    from_config(
        "t5",
        transformers.T5ForConditionalGeneration,
        seq2seq_batch,
        d_model=32,
        d_kv=8,
        d_ff=64,
        num_layers=2,
        num_heads=4,
        feed_forward_proj="gated-gelu",
        vocab_size=VOCABULARY,
        decoder_start_token_id=0,
    ),
    from_config(
        "bart",
        transformers.BartForConditionalGeneration,
        seq2seq_batch,
        vocab_size=VOCABULARY,
        **ENCODER_DECODER,
        **SPECIAL_TOKENS,
    ),
    from_config(
        "mixtral",
        transformers.MixtralForCausalLM,
        causal_batch,
        num_key_value_heads=2,
        num_local_experts=4,
        output_router_logits=True,
        **TEXT,
    ),
    from_config(
        "switch",
        transformers.SwitchTransformersForConditionalGeneration,
        seq2seq_batch,
        d_model=32,
        d_kv=8,
        d_ff=64,
        num_layers=2,
        num_decoder_layers=2,
        num_sparse_encoder_layers=1,
        num_sparse_decoder_layers=1,
        num_heads=4,
        num_experts=4,
        vocab_size=VOCABULARY,
        decoder_start_token_id=0,
    ),
    from_config(
        "mamba",
        transformers.MambaForCausalLM,
        causal_batch,
        hidden_size=32,
        state_size=8,
        num_hidden_layers=2,
        vocab_size=VOCABULARY,
    ),
    from_config(
        "detr",
        transformers.DetrForObjectDetection,
        detection_batch,
        backbone_config=resnet_backbone(4),
        num_queries=10,
        num_labels=CLASSES,
        auxiliary_loss=True,
        **ENCODER_DECODER,
    ),
    from_config(
        "deformable-detr",
        transformers.DeformableDetrForObjectDetection,
        detection_batch,
        backbone_config=resnet_backbone(2, 3, 4),
        num_feature_levels=3,
        num_queries=10,
        num_labels=CLASSES,
        **ENCODER_DECODER,
    ),
    from_config(
        "rt-detr",
        transformers.RTDetrForObjectDetection,
        detection_batch,
        backbone_config=resnet_backbone(2, 3, 4),
        encoder_in_channels=[16, 32, 32],
        encoder_hidden_dim=32,
        decoder_in_channels=[32, 32, 32],
        num_queries=10,
        num_denoising=10,
        num_labels=CLASSES,
        **ENCODER_DECODER,
    ),
    from_config(
        "wav2vec2-ctc",
        transformers.Wav2Vec2ForCTC,
        waveform_batch,
        conv_dim=(16, 16, 16),
        conv_kernel=(10, 3, 3),
        conv_stride=(5, 2, 2),
        num_conv_pos_embeddings=16,
        num_conv_pos_embedding_groups=4,
        **TEXT,
    ),
    from_config(
        "whisper",
        transformers.WhisperForConditionalGeneration,
        spectrogram_batch,
        num_mel_bins=16,
        max_source_positions=30,
        vocab_size=VOCABULARY,
        decoder_start_token_id=1,
        **ENCODER_DECODER,
        **SPECIAL_TOKENS,
    ),
    from_config(
        "clip",
        transformers.CLIPModel,
        image_text_batch,
        text_config=TEXT,
        vision_config=LAYERS | {"image_size": 32, "patch_size": 8},
        projection_dim=16,
    ),
]
