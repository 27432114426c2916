"""Whole models against onnxruntime: the zoo from both of PyTorch's exporters, and published files."""

import pickle

import numpy as np
import pytest
import torch
import transformers as hf

import cobia as cb
from cobia.bench.zoo import onnx_worker
from cobia.bench.zoo.cases import ZOO, ZooCase
from cobia.bench.zoo.worker import Workload
from tests.conftest import REAL_GPU
from tests.models.checkpoints import published_file
from tests.onnx.tools import assert_close, assert_matches, cuts, ops_run, oracle

DEVICE = "cuda" if REAL_GPU else "cpu"  # Whole models are too slow for the emulator.
FUNCTIONS = {case.function.partition(":")[2]: case.function for case in ZOO}
TRANSFORMERS = ["vit", "swin", "bert", "gpt2", "whisper_encoder", "wav2vec2", "diffusion_unet"]
MAY_NOT_EXPORT = {("swin", True), ("gpt2", False), ("diffusion_unet", False)}


@pytest.mark.parametrize("dynamo", [False, True], ids=["torchscript", "dynamo"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_model_of_the_zoo(name, dynamo, tmp_path):
    workload, path = Workload(ZooCase(name, FUNCTIONS[name], (2, False)), "cpu"), tmp_path / "model.onnx"
    try:
        feed = onnx_worker.export(workload, path, dynamo=dynamo)
    except torch.onnx.OnnxExporterError:
        assert (name, dynamo) in MAY_NOT_EXPORT
        pytest.skip("PyTorch cannot export it")
    ops = ops_run(assert_matches(path, feed, device=DEVICE, tolerance=5e-5), feed)
    assert ("Attention" in ops) == (name in TRANSFORMERS) and "Softmax" not in ops
    assert_matches(
        path, feed, device=DEVICE, dtype="float16", tolerance=0.05 if name == "mobilenet" else 0.01
    )


def test_an_exported_model_with_dynamic_sizes_and_a_recurrent_layer(tmp_path):
    class Tagger(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm, self.gru = torch.nn.LSTM(4, 6, 2, bidirectional=True), torch.nn.GRU(12, 5)

        def forward(self, x):
            y = self.gru(self.lstm(x)[0])[0]
            return torch.stack(y.unbind(-1)[1:], 0)[:, y[:, 0, 0] > y[:, 0, 0].mean()]

    torch.manual_seed(0)
    settings = {"input_names": ["x"], "dynamic_axes": {"x": {0: "steps", 1: "batch"}}, "dynamo": False}
    torch.onnx.export(
        Tagger(), (torch.randn(5, 1, 4),), tmp_path / "model.onnx", opset_version=11, **settings
    )
    feeds = [{"x": torch.randn(*shape, 4).numpy()} for shape in [(100, 3), (2, 1)]]
    model = assert_matches(tmp_path / "model.onnx", *feeds, device=DEVICE)
    assert ops_run(model, feeds[0]).total() < 40  # Its 100 steps are not unrolled.


def test_a_decoder_with_a_cache_that_starts_empty(tmp_path):
    class Step(torch.nn.Module):
        def __init__(self):
            super().__init__()
            sizes = {
                "hidden_size": 32,
                "intermediate_size": 48,
                "num_attention_heads": 4,
                "num_key_value_heads": 2,
            }
            self.model = hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=50, num_hidden_layers=1, **sizes))

        def forward(self, ids, keys, values):
            cache = hf.DynamicCache()
            cache.update(keys, values, 0)
            logits = self.model(ids, past_key_values=cache).logits
            return logits, cache.layers[0].keys, cache.layers[0].values

    torch.manual_seed(0)
    path, size = tmp_path / "model.onnx", torch.export.Dim.DYNAMIC
    example = torch.randint(50, (2, 3)), torch.randn(2, 2, 5, 8), torch.randn(2, 2, 5, 8)
    torch.onnx.export(
        Step().eval(), example, path, dynamic_shapes=[{1: size}, {2: size}, {2: size}], verbose=False
    )
    model, session, cache = cb.onnx.load(path, DEVICE), oracle(path), [np.zeros((2, 2, 0, 8), np.float32)] * 2
    for length in (4, 1, 1):
        feed = {"ids": np.arange(2 * length).reshape(2, length), "keys": cache[0], "values": cache[1]}
        _, *cache = results = model.run(None, feed)
        assert_close(results, session.run(None, feed))
    assert ops_run(model, feed)["Attention"] == 1 and cuts(model, feed) == []


WITHOUT_TORCH = """
    import pickle, sys
    import numpy as np, onnxruntime
    import cobia as cb

    model, session = cb.onnx.load(sys.argv[1]), onnxruntime.InferenceSession(sys.argv[1])
    for feed in pickle.loads(bytes.fromhex(sys.argv[2])):
        np.testing.assert_allclose(model.run(None, feed)[0], session.run(None, feed)[0], 0, 1e-3, strict=True)
    assert "torch" not in sys.modules
"""


def assert_matches_without_torch(run_python, path, feeds):
    run_python(WITHOUT_TORCH, path, pickle.dumps(feeds).hex(), emulate=False, timeout=500)


def test_minilm(run_python):
    path, feeds = published_file("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), []
    for batch, length in [(1, 3), (3, 17), (2, 128)]:
        ids = np.random.default_rng(length).integers(1000, 30_000, (batch, length))
        mask = np.arange(length) < length // np.arange(1, batch + 1)[:, None]
        feeds.append({"input_ids": ids, "attention_mask": mask.astype(int), "token_type_ids": ids % 2})
    assert_matches_without_torch(run_python, path, feeds)
    ops = ops_run(assert_matches(path, feeds[1], device=DEVICE, dtype="float16", tolerance=3e-3), feeds[1])
    assert (ops["Attention"], ops["Matmul"]) == (6, 24)


def test_a_piper_voice(run_python):
    path, feeds = (
        published_file("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"),
        [],
    )
    for length in (3, 21, 60):
        ids = np.random.default_rng(length).integers(3, 120, (1, length))
        feeds.append({"input": ids, "input_lengths": np.array([length]), "scales": np.float32([0, 1, 0])})
    assert_matches_without_torch(run_python, path, feeds)
