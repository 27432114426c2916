"""The zoo's models, with random weights. Each takes a batch, whether to train, and whether to be small.

They have their published configurations, dropout included. Images and filters are channels-last.
"""

from __future__ import annotations

from typing import Any

import torch
import transformers as hf
from torch import nn

from cobia.bench.zoo.unets import DiffusionUNet, VolumeUNet

Call = tuple[Any, tuple[Any, ...], dict[str, Any]]  # A model, and its arguments by position and by name.

# Left unset, the first call would set it, and the second would compile again.
_ONE_LABEL = {"problem_type": "single_label_classification"}
_SMALL_ENCODER = {
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 32,
}


def _classifier(
    kind: Any, tiny: dict[str, Any], batch: int, trains: bool, small: bool, **settings: Any
) -> Call:
    model = kind(kind.config_class(num_labels=1000, **_ONE_LABEL, **settings, **(tiny if small else {})))
    size = 32 if small else 224
    pixels = torch.randn(batch, 3, size, size).contiguous(memory_format=torch.channels_last)
    labels = {"labels": torch.randint(1000, (batch,))} if trains else {}
    return model.to(memory_format=torch.channels_last), (pixels,), labels


def resnet(*case: Any) -> Call:
    tiny = {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1]}
    call = _classifier(hf.ResNetForImageClassification, tiny, *case)
    for name, scale in call[0].named_parameters():
        if name.endswith(
            "layer.2.normalization.weight"
        ):  # With strong branches, rounding swamps the gradient.
            nn.init.constant_(scale, 0.05)
    return call


def convnext(*case: Any) -> Call:
    tiny = {"num_stages": 2, "hidden_sizes": [8, 16], "depths": [1, 1]}
    # At its first value of 1e-6, the layer scale would hide each block from the check.
    return _classifier(hf.ConvNextForImageClassification, tiny, *case, layer_scale_init_value=0.5)


def mobilenet(*case: Any) -> Call:
    return _classifier(hf.MobileNetV2ForImageClassification, {"depth_multiplier": 0.1}, *case)


def vit(*case: Any) -> Call:
    return _classifier(hf.ViTForImageClassification, _SMALL_ENCODER | {"image_size": 32}, *case)


def swin(*case: Any) -> Call:
    tiny = {"image_size": 32, "embed_dim": 8, "depths": [2, 1], "num_heads": [2, 2], "window_size": 4}
    return _classifier(hf.SwinForImageClassification, tiny, *case)


def bert(batch: int, trains: bool, small: bool) -> Call:
    config, length = hf.BertConfig(**_ONE_LABEL, **(_SMALL_ENCODER if small else {})), 16 if small else 128
    is_token = torch.arange(length) < torch.randint(length // 2, length, (batch, 1))
    inputs = {"input_ids": torch.randint(1, config.vocab_size, is_token.shape) * is_token}
    inputs["attention_mask"] = is_token.long()
    if trains:
        return hf.BertForSequenceClassification(config), (), inputs | {"labels": torch.randint(2, (batch,))}
    return hf.BertModel(config), (), inputs


def bert_layer(*case: Any) -> Call:
    call = bert(*case)
    del call[0].encoder.layer[1:]
    return call


def gpt2(batch: int, trains: bool, small: bool) -> Call:
    tiny = {"n_embd": 16, "n_layer": 1, "n_head": 2, "vocab_size": 99, "bos_token_id": 0, "eos_token_id": 0}
    config = hf.GPT2Config(use_cache=False, **(tiny if small else {}))
    tokens = torch.randint(config.vocab_size, (batch, 16 if small else 1024))
    model = hf.GPT2LMHeadModel(config)
    model.loss_type = "ForCausalLM"  # Left unset it logs a warning, at which Dynamo breaks its graph.
    return model, (tokens,), {"labels": tokens}


def whisper_encoder(batch: int, trains: bool, small: bool) -> Call:
    width, layers, heads, positions = (16, 1, 2, 8) if small else (768, 12, 12, 1500)
    config = hf.WhisperConfig(
        d_model=width,
        encoder_layers=layers,
        encoder_attention_heads=heads,
        encoder_ffn_dim=4 * width,
        max_source_positions=positions,
    )
    encoder = hf.models.whisper.modeling_whisper.WhisperEncoder(config)
    return encoder, (torch.randn(batch, config.num_mel_bins, 2 * positions),), {}


def wav2vec2(batch: int, trains: bool, small: bool) -> Call:
    tiny = _SMALL_ENCODER | {"conv_dim": [8] * 7, "num_conv_pos_embeddings": 8}
    model = hf.Wav2Vec2Model(hf.Wav2Vec2Config(**(tiny if small else {})))
    return model, (torch.randn(batch, 2000 if small else 160_000),), {}


def hifigan(batch: int, trains: bool, small: bool) -> Call:
    tiny = {"upsample_initial_channel": 32, "resblock_kernel_sizes": [3], "resblock_dilation_sizes": [[1, 3]]}
    first_version = {"upsample_rates": [8, 8, 2, 2], "upsample_kernel_sizes": [16, 16, 4, 4]}
    model = hf.SpeechT5HifiGan(hf.SpeechT5HifiGanConfig(**first_version, **(tiny if small else {})))
    for layer in model.modules():  # With transformers' small first weights, only the biases would be heard.
        if isinstance(layer, nn.Conv1d | nn.ConvTranspose1d):
            layer.reset_parameters()
    return model, (torch.randn(batch, 4 if small else 800, 80),), {}


def diffusion_unet(batch: int, trains: bool, small: bool) -> Call:
    model = DiffusionUNet([8, 16], 1024, head=4, groups=2) if small else DiffusionUNet([320, 640, 1280], 1024)
    size = 8 if small else 64
    latents = torch.randn(batch, 4, size, size).contiguous(memory_format=torch.channels_last)
    arguments = latents, torch.randint(16, (batch,)), torch.randn(batch, 77, 1024)
    return model.to(memory_format=torch.channels_last), arguments, {}


def volume_unet(batch: int, trains: bool, small: bool) -> Call:
    model, size = (VolumeUNet([4, 8], 4), 8) if small else (VolumeUNet([32, 64, 128, 256], 4), 96)
    arguments = torch.randn(batch, 1, size, size, size), torch.randint(4, (batch, size, size, size))
    return model.to(memory_format=torch.channels_last_3d), arguments, {}
