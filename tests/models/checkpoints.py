"""Checkpoints for tests: random ones written by transformers, and real ones."""

import json
import os
from functools import cache
from pathlib import Path

import pytest

PHOTO = Path(__file__).resolve().parents[2] / "examples" / "photo.jpg"
TINY = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [2, 1], "num_labels": 5}
TINY_LLAMA = {
    "vocab_size": 260,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "eos_token_id": None,
}
TINY_MIMI = {
    "hidden_size": 16,
    "upsample_groups": 16,
    "num_filters": 4,
    "upsampling_ratios": [6],
    "num_hidden_layers": 2,
    "intermediate_size": 24,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "sliding_window": 5,
    "num_quantizers": 4,
    "codebook_size": 32,
    "codebook_dim": 8,
    "vector_quantization_hidden_dimension": 8,
}
TEMPLATE = """{{ bos_token }}
{%- for message in messages %}
    {% if message.role not in ["system", "user"] %}{{ raise_exception("unknown role") }}{% endif %}
{{ message.role }}: {{ message.content | tojson }}
{% endfor %}
{% if add_generation_prompt %}assistant:{% endif %}"""


def write_resnet(folder, **config):
    """Returns the model in float64, with batch norms that are far from doing nothing."""
    import torch
    from transformers import ResNetConfig, ResNetForImageClassification

    torch.manual_seed(0)
    model = ResNetForImageClassification(ResNetConfig(**config)).eval().requires_grad_(False)
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.weight.uniform_(0.5, 1.5)
            module.bias.normal_(0, 0.3)
            module.running_mean.normal_(0, 0.3)
            module.running_var.uniform_(0.5, 2)
    model.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text('{"size": 16}')
    return model.double()


def write_llama(folder, model_type="llama", **config):
    """Returns the model in float64. Its attention is far from uniform, and its norms and biases matter."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **TINY_LLAMA | config))
    for name, weight in model.eval().requires_grad_(False).named_parameters():
        weight.normal_("norm" in name, 0.2 if weight.ndim == 1 else weight.shape[1] ** -0.5)
    model.save_pretrained(folder)
    return model.double()


def write_mimi(folder, **config):
    """Returns the model in float64. Its codebooks are random too, and its transformers matter."""
    import torch
    from transformers import MimiConfig, MimiModel

    torch.manual_seed(0)
    model = MimiModel(MimiConfig(**config)).eval().requires_grad_(False)
    for name, weight in model.state_dict().items():
        if name.endswith(("norm.weight", "scale", "cluster_usage")):
            weight.uniform_(0.5, 1.5)
        elif not name.endswith("initialized"):
            weight.normal_(0, 0.1 if weight.ndim == 1 else weight[0].numel() ** -0.5)
    model.save_pretrained(folder)
    return model.double()


def write_tokenizer(folder):
    """A token for each byte, and `<s>` to start a text."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>"])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 256)])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>", "chat_template": TEMPLATE}))


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def real_resnet():
    return published("microsoft/resnet-50", "COBIA_TEST_RESNET", "preprocessor_config.json")


def real_llama():
    files = "generation_config.json", "tokenizer.json", "tokenizer_config.json"
    return published("HuggingFaceTB/SmolLM2-135M-Instruct", "COBIA_TEST_LLAMA", *files)


def real_mimi():
    return published("kyutai/mimi", "COBIA_TEST_MIMI")


def published(repository, variable, *files):
    if folder := os.environ.get(variable):
        return Path(folder)
    path, reason = _download(repository, "config.json", *files, "model.safetensors")
    if path is None:
        pytest.skip(f"{variable} is not set, and the hub is out of reach: {reason}")
    return path.parent


def published_file(repository, name):
    path, reason = _download(repository, name)
    return path or pytest.skip(f"the hub is out of reach: {reason}")


@cache
def _download(repository, *files):
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    try:
        for name in files:
            path = try_to_load_from_cache(repository, name)
            path = path if isinstance(path, str) else hf_hub_download(repository, name)
    except (OSError, RuntimeError) as error:
        return None, error
    return Path(path), None
