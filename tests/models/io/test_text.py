"""The tokenizer and chat templates."""

import json
import os
import shutil
from dataclasses import make_dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import tokenizers
import transformers
from packaging.version import Version
from transformers import AutoTokenizer, PreTrainedTokenizerFast

import cobia as cb
from tests.models.checkpoints import TEMPLATE, edit_json, real_llama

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


# Earlier releases may treat messages and special tokens in other ways.
IS_RECENT = Version(transformers.__version__) >= Version("5.27")
as_in_transformers = pytest.mark.skipif(not IS_RECENT, reason="needs transformers 5.27")


def assert_as_transformers(folder, chat, text):
    ours, theirs = tokenizer_in(folder), AutoTokenizer.from_pretrained(folder)
    assert ours.chat(chat) == theirs.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    assert ours.encode(text) == theirs.encode(text)
    assert ours.decode(ours.encode(text)) == theirs.decode(ours.encode(text), skip_special_tokens=True)


def write_sentencepiece(folder):
    """In Llama 2's published form: a normalizer adds the space, and rare characters are bytes."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "▁a"]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    model = tokenizers.models.BPE(vocabulary, [("▁", "a")], unk_token="<unk>", byte_fallback=True)
    tokenizer, normalizers, decoders = (
        tokenizers.Tokenizer(model),
        tokenizers.normalizers,
        tokenizers.decoders,
    )
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    )
    tokenizer.add_special_tokens(pieces[:3])
    tokenizer.save(str(folder / "tokenizer.json"))


@pytest.mark.parametrize(
    ("template", "message", "text"),
    [
        ("a{% generation %}{{ messages[0].role }}{% endgeneration %}b", {}, "auserb"),
        ("{% set x = 1 %}{%- generation -%} {% set x = 2 %}{{ x }}{% endgeneration %}{{ x }}", {}, "21"),
        ("{{ messages[0] | list }}", {"tool_calls": None, "content": None}, "['role']"),
        ("{{ messages[0].call | tojson }}", {"call": {"id": None, "n": np.int64(3)}}, '{"id": null, "n": 3}'),
        ("{{ messages[0].thinking }}{{ messages[0].reasoning_content }}", {"reasoning": "x"}, "xx"),
        ("{{ [1] | tojson(false, 1) }}", {}, "[\n 1\n]"),
        ({"default": "a", "tool_use": "b"}, {}, "a"),
    ],
    ids=["generation", "its scope", "none", "nested", "reasoning", "tojson", "by key"],
)
def test_what_a_template_writes(llama_folder, template, message, text):
    edit_json(llama_folder / "tokenizer_config.json", chat_template=template)
    tokenizer, chat = tokenizer_in(llama_folder), [{"role": "user"} | message]
    assert tokenizer.decode(tokenizer.chat(chat)) == text
    if IS_RECENT:
        assert_as_transformers(llama_folder, chat, text)


def test_a_message_may_be_a_record(llama_folder):
    tokenizer, record = tokenizer_in(llama_folder), make_dataclass("Message", ["role", "content"])
    assert tokenizer.chat([record(**message) for message in CHAT]) == tokenizer.chat(CHAT)


def added(content, **flags):
    plain = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized", "special"], False)
    return {"content": content} | plain | flags


NAMES = "{{ bos_token }}|{{ eos_token }}|{{ sep_token }}|{{ mask_token }}|{{ pad_token }}|{{ image_token }}"


@as_in_transformers
@pytest.mark.parametrize(
    ("config", "files"),
    [
        ({}, {"special_tokens_map": {"bos_token": "<s>", "eos_token": added("<a>", lstrip=True)}}),
        (
            {"bos_token": "<s>", "eos_token": "<a>"},
            {"special_tokens_map": {"bos_token": "<b>", "eos_token": None}},
        ),
        ({"added_tokens_decoder": {}}, {"special_tokens_map": {"bos_token": "<s>"}}),
        ({"mask_token": "<a>", "sep_token": "<b>", "image_token": "<c>", "add_bos_token": False}, {}),
        ({"eos_token": added("<a>", rstrip=True) | {"__type": "AddedToken"}}, {}),
        ({"tokenizer_class": "LlamaTokenizerFast"}, {}),
        ({"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True}, {}),
        ({"extra_special_tokens": {"image_token": "<c>"}}, {}),
        ({"extra_special_tokens": ["<c>", "<a>"], "pad_token": "<b>"}, {}),
        ({"extra_special_tokens": {}, "additional_special_tokens": ["<b>"]}, {}),
        ({}, {"special_tokens_map": {"additional_special_tokens": ["<b>"]}}),
        ({"added_tokens_decoder": {"1000": added("<b>", special=True), "257": added("<a>")}}, {}),
        (
            {
                "added_tokens_decoder": {"256": added("<s>", rstrip=True), "257": added("<a>")},
                "eos_token": "<a>",
            },
            {},
        ),
        ({"eos_token": "<c>"}, {"added_tokens": {"<c>": 258, "<a>": 257, "<s>": 256}}),
    ],
    ids=range(14),
)
def test_tokens_outside_the_tokenizer_file(llama_folder, config, files):
    for name, values in (files | {"tokenizer_config": config | {"chat_template": NAMES}}).items():
        (llama_folder / f"{name}.json").write_text(json.dumps(values))
    assert_as_transformers(llama_folder, CHAT, "x <a> <b> <c> <s> y")


@as_in_transformers
@pytest.mark.parametrize(
    ("model_type", "config"),
    [
        ("llama", {}),
        ("llama", {"legacy": True, "eos_token": None}),
        ("llama", {"add_prefix_space": False}),
        ("mistral", {}),
    ],
    ids=str,
)
def test_a_sentencepiece_tokenizer(llama_folder, model_type, config):
    write_sentencepiece(llama_folder)
    edit_json(llama_folder / "config.json", model_type=model_type)
    config = config | {"tokenizer_class": "LlamaTokenizerFast", "chat_template": f"a{NAMES}a"}
    (llama_folder / "tokenizer_config.json").write_text(json.dumps(config))
    assert_as_transformers(llama_folder, CHAT, " a</s>a é")


@as_in_transformers
def test_smollm2s_tokenizer():
    assert_as_transformers(real_llama(), CHAT, "Steps:\n\n1. Add  2 ½ cups<|im_end|>")


@pytest.mark.parametrize(
    ("key", "value"),
    [("sep_token", 7), ("added_tokens_decoder", {"x": added("a")}), ("additional_special_tokens", "<a>")],
)
def test_a_bad_token(llama_folder, key, value):
    edit_json(llama_folder / "tokenizer_config.json", **{key: value})
    with pytest.raises(cb.Error, match=rf"tokenizer_config\.json: {key} must be"):
        tokenizer_in(llama_folder)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows(llama_folder, encoding):
    (llama_folder / "chat_template.jinja").write_text(f"é {TEMPLATE}", "utf-8")
    wanted = tokenizer_in(llama_folder).chat(CHAT)
    for path in (*llama_folder.glob("*.json"), llama_folder / "chat_template.jinja"):
        path.write_text(path.read_text("utf-8"), encoding, newline="\r\n")
    assert tokenizer_in(llama_folder).chat(CHAT) == wanted


def test_a_template_in_a_legacy_encoding(llama_folder):
    (llama_folder / "chat_template.jinja").write_text("Café", "cp1252")
    with pytest.raises(cb.Error, match=r"chat_template\.jinja is not valid UTF-8 near byte 3"):
        tokenizer_in(llama_folder).chat(CHAT)


def test_a_folder_whose_name_is_not_utf_8(llama_folder):
    renamed = shutil.copytree(llama_folder, llama_folder.with_name(os.fsdecode(b"caf\xe9")))
    assert tokenizer_in(renamed).chat(CHAT) == tokenizer_in(llama_folder).chat(CHAT)


@pytest.mark.parametrize("byte_fallback", [False, True])
def test_a_stream_goes_on_from_any_byte(llama_folder, byte_fallback):
    if byte_fallback:
        write_sentencepiece(llama_folder)
    tokenizer, text = tokenizer_in(llama_folder), "aé漢字🙂b"
    data = text.encode()
    ids = tokenizer.encode(text)[-len(data) :]
    for cut in range(len(ids) + 1):
        rest = text.removeprefix(data[:cut].decode(errors="ignore"))
        assert list(tokenizer.stream(ids[cut:], after=ids[:cut])) == list(rest)
    assert "".join(tokenizer.stream(ids[:7])) == "aé漢\N{REPLACEMENT CHARACTER}"
    assert list(tokenizer.stream(ids[-1:], after=tokenizer.encode("\N{REPLACEMENT CHARACTER}"))) == ["b"]


def test_a_stream_repeats_nothing_of_a_token_that_ends_within_a_character(llama_folder):
    pieces = tokenizers.Tokenizer(tokenizers.models.BPE({"aÃ": 0, "©Ã": 1, "©": 2}, []))  # é is C3 A9.
    pieces.decoder = tokenizers.decoders.ByteLevel()
    pieces.save(str(llama_folder / "tokenizer.json"))
    assert list(tokenizer_in(llama_folder).stream([1, 2], after=[0])) == ["éé"]
    assert list(tokenizer_in(llama_folder).stream([2], after=[0, 1])) == ["é"]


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

    from_str_before_1 = tokenizers.Tokenizer.from_str

    def __init__(self, text):
        self.text, self.truncation, self.padding = text, "the file's", "the file's"

    def compile(self):
        tokenizer = Uncompiled.from_str_before_1(self.text)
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
        monkeypatch.setattr(tokenizers, "Tokenizer", SimpleNamespace(from_str=Uncompiled))
    assert tokenizer_in(llama_folder).encode("Hello") == wanted


@pytest.mark.parametrize("ids", [[-100], [2**32], ["a"], [[1]], 1])
def test_bad_ids_are_named(llama_folder, ids):
    tokenizer = tokenizer_in(llama_folder)
    with pytest.raises(cb.Error, match=r"ids? must be"):
        tokenizer.decode(ids)
    with pytest.raises(cb.Error, match=r"ids? must be"):
        list(tokenizer.stream(ids))


def test_keywords_reach_the_template(llama_folder):
    template = (
        "{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}{{ messages[0].content }}"
        "{% if add_generation_prompt %}>{% if enable_thinking is false %}</think>{% endif %}{% endif %}"
    )
    edit_json(llama_folder / "tokenizer_config.json", chat_template=template)
    ours, theirs = cb.models.load(llama_folder, "cpu").tokenizer, AutoTokenizer.from_pretrained(llama_folder)
    chat, tool = [{"role": "user", "content": "Hi"}], {"type": "function", "function": {"name": "é"}}
    keywords = [{}, {"enable_thinking": False}, {"tools": [tool]}, {"add_generation_prompt": False}]
    texts = [ours.decode(ours.chat(chat, **each)) for each in keywords]
    defaults = {"tokenize": False, "add_generation_prompt": True}
    assert texts == [theirs.apply_chat_template(chat, **defaults | each) for each in keywords]
    assert len(set(texts)) == len(keywords)
    with pytest.raises(TypeError, match="chat has no continue_final_message"):
        ours.chat(chat, continue_final_message=True)
