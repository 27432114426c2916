"""Tiny models with random weights. Each entry gives a module, and a function that makes its arguments."""

import torch
import transformers as hf
from torch import nn
from torch.nn import functional

from cobia.bench.zoo import models as zoo

ENCODER = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
TEXT = ENCODER | {"vocab_size": 50, "max_position_embeddings": 32, "pad_token_id": 0}
IDS = {"bos_token_id": 1, "eos_token_id": 2}
DECODER = TEXT | IDS | {"num_key_value_heads": 1, "head_dim": 8, "use_cache": False}
PAIR = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32}
PAIR |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2, "vocab_size": 50, "use_cache": False}
PAIR |= IDS | {"pad_token_id": 0, "decoder_start_token_id": 1}
PATCHES = ENCODER | {"image_size": 16, "patch_size": 4}
WAVES = ENCODER | {"conv_dim": [8] * 3, "conv_kernel": [5, 3, 2], "conv_stride": [3, 2, 2]}
WAVES |= {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2, "apply_spec_augment": False}


def tokens(length=7):
    return torch.randint(3, 50, (2, length))


def text(**more):
    return {
        "input_ids": tokens(),
        "attention_mask": (torch.arange(7) < torch.tensor([[7], [4]])).long(),
        **more,
    }


def labelled():
    return text(labels=tokens())


def pixels(size=16, **more):
    return {"pixel_values": torch.randn(2, 3, size, size), **more}


def built(kind, inputs, **settings):
    """Dropout is off, since eager PyTorch draws other numbers."""

    def build():
        config = getattr(hf, kind).config_class(**settings)
        for name, value in config.to_dict().items():
            if "drop" in name and isinstance(value, float):
                setattr(config, name, 0.0)
        model = getattr(hf, kind)(config)
        model.loss_type = model.loss_type or "ForCausalLM"
        return model, (), inputs()

    return build


def from_zoo(function, trains=False):
    def build():
        model, args, kwargs = function(2, trains, True)
        for layer in model.modules():
            if isinstance(layer, nn.Dropout):
                layer.p = 0.0
        return model, args, kwargs

    return build


def plain(make, *shapes):
    return lambda: (make(), tuple(torch.randn(shape, requires_grad=True) for shape in shapes), {})


class Dlrm(nn.Module):
    """Bags of embeddings and dense features, and their dot products (Naumov and others, 2019)."""

    def __init__(self):
        super().__init__()
        self.bags = nn.ModuleList(nn.EmbeddingBag(20, 4, mode=mode) for mode in ("sum", "mean", "max"))
        self.bottom = nn.Sequential(nn.Linear(5, 4), nn.ReLU())
        self.top = nn.Sequential(nn.Linear(4 + 6, 8), nn.PReLU(), nn.Linear(8, 1))
        self.register_buffer("pairs", torch.tril_indices(4, 4, -1))

    def forward(self, dense, items, offsets, clicks):
        features = torch.stack([self.bottom(dense), *(bag(items, offsets) for bag in self.bags)], 1)
        products = torch.bmm(features, features.mT)[:, self.pairs[0], self.pairs[1]]
        logits = self.top(torch.cat([features[:, 0], products], 1))
        return functional.binary_cross_entropy_with_logits(logits[:, 0], clicks)


class FactorizationMachine(nn.Module):
    def __init__(self):
        super().__init__()
        self.factors, self.linear = nn.Embedding(50, 4, padding_idx=3), nn.Embedding(50, 1)
        self.deep = nn.Sequential(
            nn.Flatten(), nn.Linear(28, 8), nn.BatchNorm1d(8), nn.ELU(), nn.Linear(8, 1)
        )

    def forward(self, fields, ratings):
        v = self.factors(fields)
        pairs = 0.5 * (v.sum(1).square() - v.square().sum(1)).sum(1)
        return functional.mse_loss(self.linear(fields).sum((1, 2)) + pairs + self.deep(v)[:, 0], ratings)


class SpeechRecognizer(nn.Module):
    """A convolution, and a GRU both ways, as in Deep Speech 2."""

    def __init__(self):
        super().__init__()
        self.front = nn.Sequential(nn.Conv1d(5, 6, 3, 2), nn.BatchNorm1d(6), nn.Hardtanh(0, 20))
        self.gru, self.letters = nn.GRU(6, 4, 2, bidirectional=True), nn.Linear(8, 5)

    def forward(self, x):
        return self.letters(self.gru(self.front(x).permute(2, 0, 1))[0]).log_softmax(2)


class CellDecoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.gru = nn.LSTMCell(4, 5), nn.GRUCell(5, 4)

    def forward(self, x):
        state = None
        for _ in range(2):
            state = self.lstm(x, state)
            x = self.gru(state[0], x)
        return x


class SpatialTransformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.locate = nn.Sequential(
            nn.Conv2d(2, 3, 3), nn.AdaptiveMaxPool2d(2), nn.Flatten(), nn.Linear(12, 6)
        )

    def forward(self, x):
        grid = functional.affine_grid(self.locate(x).view(-1, 2, 3), x.shape, align_corners=False)
        return functional.grid_sample(x, grid, align_corners=False)


def style_transfer():
    return nn.Sequential(
        nn.ReflectionPad2d(2),
        nn.Conv2d(3, 4, 5),
        nn.InstanceNorm2d(4, affine=True, track_running_stats=True),
        nn.Mish(),
        nn.AvgPool2d(3, 2, 1),
        nn.Upsample(scale_factor=1.5, mode="bicubic"),
        nn.Conv2d(4, 12, 3, padding="same", padding_mode="replicate"),
        nn.PixelShuffle(2),
        nn.LocalResponseNorm(3),
    )


def generator():
    layers = nn.ConvTranspose2d(4, 6, 4, bias=False), nn.BatchNorm2d(6), nn.ReLU(inplace=True)
    return nn.Sequential(*layers, nn.ConvTranspose2d(6, 2, 3, 2, 1, 1, groups=2), nn.Tanh())


def wav2vec2():
    model, *inputs = built("Wav2Vec2Model", lambda: {"input_values": torch.randn(2, 120)}, **WAVES)()
    model.feature_extractor._requires_grad = False  # Or it sets its input's flag, which breaks the graph.
    return model, *inputs


def classified():
    return pixels(32, labels=torch.tensor([0, 1]))


ARCHITECTURES = {
    # Vision
    "resnet": from_zoo(zoo.resnet, trains=True),
    "convnext": from_zoo(zoo.convnext, trains=True),
    "vit": from_zoo(zoo.vit, trains=True),
    "swin": built(
        "SwinModel",
        pixels,
        image_size=16,
        patch_size=2,
        embed_dim=8,
        depths=[2, 1],
        num_heads=[2, 2],
        window_size=4,
    ),
    "regnet": built(
        "RegNetForImageClassification",
        classified,
        embedding_size=8,
        hidden_sizes=[8, 16],
        depths=[1, 1],
        groups_width=4,
    ),
    "segformer": built(
        "SegformerForImageClassification",
        classified,
        num_encoder_blocks=2,
        depths=[1, 1],
        hidden_sizes=[8, 16],
        num_attention_heads=[1, 2],
        sr_ratios=[2, 1],
    ),
    "poolformer": built(
        "PoolFormerModel", lambda: pixels(32), num_encoder_blocks=2, depths=[1, 1], hidden_sizes=[8, 16]
    ),
    "dinov2": built(
        "Dinov2Model",
        lambda: pixels(24),
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        image_size=16,
        patch_size=4,
    ),
    "clip": built(
        "CLIPModel",
        lambda: text(**pixels(), return_loss=True),
        text_config=TEXT | IDS,
        vision_config=PATCHES,
        projection_dim=8,
    ),
    "spatial transformer": plain(SpatialTransformer, (2, 2, 8, 8)),
    "style transfer": plain(style_transfer, (2, 3, 8, 8)),
    "generator": plain(generator, (3, 4, 1, 1)),
    # Text
    "bert": built("BertForMaskedLM", labelled, **TEXT),
    "distilbert": built("DistilBertModel", text, vocab_size=50, dim=16, n_layers=1, n_heads=2, hidden_dim=32),
    "deberta": built("DebertaV2Model", text, **TEXT, relative_attention=True, pos_att_type=["c2p", "p2c"]),
    "gpt-2": built(
        "GPT2LMHeadModel", labelled, **IDS, vocab_size=50, n_embd=16, n_layer=1, n_head=2, use_cache=False
    ),
    "llama": built("LlamaForCausalLM", labelled, **DECODER),
    "gemma 2": built("Gemma2ForCausalLM", labelled, **DECODER, sliding_window=3, attn_implementation="eager"),
    "bloom": built(
        "BloomForCausalLM", labelled, vocab_size=50, hidden_size=16, n_layer=1, n_head=2, use_cache=False
    ),
    "t5": built(
        "T5ForConditionalGeneration",
        labelled,
        vocab_size=50,
        d_model=16,
        d_kv=8,
        d_ff=32,
        num_layers=1,
        num_heads=2,
        use_cache=False,
        decoder_start_token_id=0,
    ),
    "bart": built("BartForConditionalGeneration", labelled, **PAIR, max_position_embeddings=32),
    "transformer": plain(lambda: nn.Transformer(8, 2, 1, 1, 16, 0.0, batch_first=True), (2, 5, 8), (2, 4, 8)),
    # Audio
    "whisper": built(
        "WhisperForConditionalGeneration",
        lambda: {"input_features": torch.randn(2, 6, 16), "labels": tokens()},
        **PAIR,
        num_mel_bins=6,
        max_source_positions=8,
        max_target_positions=16,
    ),
    "wav2vec2": wav2vec2,
    "hifi-gan": from_zoo(zoo.hifigan),
    "speech recognizer": plain(SpeechRecognizer, (2, 5, 15)),
    # U-Nets
    "diffusion u-net": from_zoo(zoo.diffusion_unet),
    "3-d u-net": from_zoo(zoo.volume_unet),
    # Recurrent
    "lstm": plain(lambda: nn.LSTM(4, 6, 2, batch_first=True, bidirectional=True), (2, 5, 4)),
    "projected lstm": plain(lambda: nn.LSTM(4, 6, proj_size=3, bias=False), (5, 4)),
    "elman": plain(lambda: nn.RNN(4, 6, 2, nonlinearity="relu"), (5, 2, 4)),
    "cell decoder": plain(CellDecoder, (3, 4)),
    # Recommendation
    "dlrm": lambda: (
        Dlrm(),
        (torch.randn(3, 5), torch.randperm(20)[:7], torch.tensor([0, 3, 3]), torch.rand(3)),
        {},
    ),
    "factorization machine": lambda: (FactorizationMachine(), (torch.randint(8, (6, 7)), torch.randn(6)), {}),
}
