"""The tokenizer and chat templates."""

from types import SimpleNamespace

import pytest
import tokenizers
from transformers import PreTrainedTokenizerFast

import cobia as cb
from tests.models.checkpoints import TEMPLATE, edit_json

CHAT = [{"role": "system", "content": "<Be> brief"}, {"role": "user", "content": "Café?"}]


def tokenizer_in(folder):
    return cb.models.load(folder, "cpu").tokenizer


@pytest.mark.parametrize("kept", ["as text", "by name", "in a file"])
def test_matches_transformers(llama_folder, kept):
    if kept == "by name":
        named = [{"name": "tool_use", "template": "no"}, {"name": "default", "template": TEMPLATE}]
        edit_json(llama_folder / "tokenizer_config.json", chat_template=named)
    if kept == "in a file":
        (llama_folder / "chat_template.jinja").write_text(f"first {TEMPLATE}")
    ours, theirs = tokenizer_in(llama_folder), PreTrainedTokenizerFast.from_pretrained(llama_folder)
    assert ours.chat(CHAT) == theirs.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    assert ours.encode("Café") == theirs.encode("Café")


def test_a_stream_splits_no_character(llama_folder):
    tokenizer = tokenizer_in(llama_folder)
    ids = tokenizer.encode("aé漢🙂")
    assert list(tokenizer.stream(ids)) == ["a", "é", "漢", "🙂"]
    assert list(tokenizer.stream(ids[:-1])) == ["a", "é", "漢", "\N{REPLACEMENT CHARACTER}"]


def test_a_stream_keeps_the_spaces_that_a_decoder_strips_from_the_start(llama_folder):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"▁one": 0, "▁two": 1}, "▁one"))
    words.decoder = tokenizers.decoders.Metaspace()
    words.save(str(llama_folder / "tokenizer.json"))
    tokenizer = tokenizer_in(llama_folder)
    assert list(tokenizer.stream([0, 1])) == ["one", " two"]
    assert list(tokenizer.stream([1], after=[0])) == [" two"]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "no chat template"),
        (7, "chat_template must be"),
        ("{% if %}", "is not valid"),
        ("{{ raise_exception('no system role') }}", "failed: no system role"),
        ("{{ messages.clear() }}", "failed: .*unsafe"),
    ],
)
def test_a_bad_template(llama_folder, template, message):
    edit_json(llama_folder / "tokenizer_config.json", chat_template=template)
    with pytest.raises(cb.Error, match=message):
        tokenizer_in(llama_folder).chat(CHAT)


def test_bad_text_and_files(llama_folder):
    with pytest.raises(cb.Error, match="not valid Unicode"):
        tokenizer_in(llama_folder).encode("\udcff")
    with pytest.raises(cb.Error, match="list of dicts"):
        tokenizer_in(llama_folder).chat("Hello")
    (llama_folder / "tokenizer.json").write_text("{}")
    with pytest.raises(cb.Error, match="is not a tokenizer"):
        tokenizer_in(llama_folder)
    (llama_folder / "tokenizer.json").unlink()
    with pytest.raises(cb.Error, match=r"has no tokenizer\.json"):
        tokenizer_in(llama_folder)


class Uncompiled:
    """The form of a tokenizer from tokenizers 1.0 on, which the test extra's transformers rules out."""

    from_file_before_1 = tokenizers.Tokenizer.from_file

    def __init__(self, path):
        self.path, self.truncation, self.padding = path, "the file's", "the file's"

    def compile(self):
        tokenizer = Uncompiled.from_file_before_1(self.path)
        if self.truncation is None:
            tokenizer.no_truncation()
        if self.padding is None:
            tokenizer.no_padding()
        return tokenizer


@pytest.mark.parametrize("compiles", [False, True])
def test_a_file_that_truncates_and_pads_is_overruled(llama_folder, monkeypatch, compiles):
    path, wanted = str(llama_folder / "tokenizer.json"), tokenizer_in(llama_folder).encode("Hello")
    stored = tokenizers.Tokenizer.from_file(path)
    stored.enable_truncation(3)
    stored.enable_padding(length=20)
    stored.save(path)
    if compiles:
        monkeypatch.setattr(tokenizers, "Tokenizer", SimpleNamespace(from_file=Uncompiled))
    assert tokenizer_in(llama_folder).encode("Hello") == wanted
