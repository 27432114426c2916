"""Models with their published weights give what eager PyTorch gives."""

import pytest
import torch
import transformers as hf
from PIL import Image

from tests.conftest import ROOT
from tests.models.checkpoints import published
from tests.torch.tools import assert_same_results, programs_run, strict

TOKENIZER = "tokenizer.json", "tokenizer_config.json"


@torch.no_grad()
def test_vit(device):
    folder = published("google/vit-base-patch16-224", "COBIA_TEST_VIT")
    model = hf.ViTForImageClassification.from_pretrained(folder).to(device)
    photo = Image.open(ROOT / "examples" / "photo.jpg").convert("RGB").resize((224, 224))
    pixels = torch.frombuffer(bytearray(photo.tobytes()), dtype=torch.uint8).view(1, 224, 224, 3)
    pixels = pixels.to(device).permute(0, 3, 1, 2) / 127.5 - 1
    assert_same_results(strict(model)(pixels), model(pixels))


@torch.no_grad()
def test_minilm(device):
    folder = published("sentence-transformers/all-MiniLM-L6-v2", "COBIA_TEST_MINILM", *TOKENIZER)
    model, tokenize = (
        hf.AutoModel.from_pretrained(folder).to(device),
        hf.AutoTokenizer.from_pretrained(folder),
    )
    compiled = strict(model, freeze=True)
    for sentences in (
        ["A cat sits.", "Convolutions slide a filter over an image."],
        ["Short", "and not so", "long"],
    ):
        batch = tokenize(sentences, padding=True, return_tensors="pt").to(device)
        assert_same_results(compiled(**batch), model(**batch))


@pytest.mark.filterwarnings("error:cobia leaves")
def test_whisper_transcribes_alike(device):
    configs = "generation_config.json", "preprocessor_config.json"
    folder = published("openai/whisper-tiny", "COBIA_TEST_WHISPER", *TOKENIZER, *configs)
    model = hf.WhisperForConditionalGeneration.from_pretrained(folder).to(device)
    processor = hf.WhisperProcessor.from_pretrained(folder)
    time = torch.arange(48_000) / 16_000
    melody = torch.sin(2 * torch.pi * time * 220 * 2 ** ((time * 4).floor() % 5 / 6)) * (1 - time * 4 % 1)
    features = processor(melody.numpy(), sampling_rate=16_000, return_tensors="pt").input_features.to(device)

    def transcribe():
        settings = {"min_new_tokens": 8, "max_new_tokens": 8, "output_logits": True}
        result = model.generate(features, language="en", return_dict_in_generate=True, **settings)
        return processor.batch_decode(result.sequences), result.logits

    expected = transcribe()
    for module in (model, model.model.encoder):  # `generate` calls the encoder by itself.
        module.forward = strict(module.forward)
    (text, logits), kinds = programs_run(transcribe)
    assert text == expected[0] and len(kinds) >= 3
    assert_same_results(logits, expected[1], 1e-3)
