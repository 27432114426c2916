"""From text and chats to token ids, and back."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any

from cobia.core.errors import ArgumentError, ArgumentTypeError, FileFormatError, MissingFileError
from cobia.models.io.checkpoint import Checkpoint
from cobia.models.io.config import MAX_JSON_BYTES, Config, read_start
from cobia.models.io.extras import require
from cobia.models.io.template import Template

_MAX_TOKENIZER_BYTES = 128 << 20
_TEMPLATE_FILE = "chat_template.jinja"
_SPECIAL_TOKENS = ("bos_token", "eos_token", "unk_token", "pad_token")
_UNFINISHED = "\N{REPLACEMENT CHARACTER}"  # What the first bytes of a character decode to.


class Tokenizer:
    """A checkpoint's tokenizer.json and its chat template."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        library = require("tokenizers")
        path = checkpoint.find("tokenizer.json")
        if path is None:
            raise MissingFileError(f"{checkpoint} has no tokenizer.json; `save_pretrained` writes one")
        read_start(path, 64)
        if path.stat().st_size > _MAX_TOKENIZER_BYTES:
            raise FileFormatError(
                f"{path} is over {_MAX_TOKENIZER_BYTES >> 20} MiB, too large for a tokenizer"
            )
        self._path = path
        with self._as_file_error("is not a tokenizer"):
            self._tokenizer = _for_whole_texts(library.Tokenizer.from_file(str(path)))

    def encode(self, text: str) -> list[int]:
        """Plain text, with whatever token the model expects at its start."""
        return self._encode(text, add_special_tokens=True)

    def chat(self, messages: Sequence[Mapping[str, Any]]) -> list[int]:
        """Messages, each with a "role" and a "content", up to where the assistant's answer begins."""
        if not isinstance(messages, list | tuple) or not all(isinstance(x, Mapping) for x in messages):
            raise ArgumentTypeError('a chat must be a list of dicts, each with a "role" and a "content"')
        text = self._template.render(
            messages=messages, add_generation_prompt=True, tools=None, documents=None
        )
        return self._encode(text, add_special_tokens=False)

    def decode(self, ids: Iterable[int]) -> str:
        """The text, without special tokens."""
        return str(self._tokenizer.decode(list(ids)))

    def stream(self, ids: Iterable[int], after: Sequence[int] = ()) -> Iterator[str]:
        """The text that `ids` add to the tokens `after`, piece by piece and in whole characters."""
        # A token's spelling can depend on the one before it, so each piece is decoded behind the last.
        shown, waiting, text = list(after), [], ""
        for token in ids:
            waiting.append(token)
            text = self.decode(shown + waiting)[len(self.decode(shown)) :]
            if text and not text.endswith(_UNFINISHED):
                yield text
                shown, waiting, text = waiting, [], ""
        if text:
            yield text

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        if not isinstance(text, str):
            raise ArgumentTypeError(f"the text must be a string, got {type(text).__name__}")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ArgumentError(f"the text is not valid Unicode at character {error.start}") from None
        with self._as_file_error("cannot encode the text"):
            return list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids)

    @contextmanager
    def _as_file_error(self, fault: str) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            # A panic in the library is no `Exception`, and its class cannot be imported.
            if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
                raise
            raise FileFormatError(f"{self._path} {fault} ({error}); download it again") from error

    @cached_property
    def _template(self) -> Template:
        config = self._checkpoint.config("tokenizer_config.json")
        names = {key: _read_token(config, key) for key in _SPECIAL_TOKENS if key in config}
        return Template(_read_template(self._checkpoint, config), names, self._checkpoint)


def _for_whole_texts(tokenizer: Any) -> Any:
    """With no truncation and no padding. From tokenizers 1.0 on, only its compiled form encodes."""
    if hasattr(tokenizer, "compile"):
        tokenizer.truncation = tokenizer.padding = None
        return tokenizer.compile()
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def _read_template(checkpoint: Checkpoint, config: Config) -> str:
    # The file wins, but is not worth a request to the hub if the config has a template.
    if "chat_template" not in config or (checkpoint.path / _TEMPLATE_FILE).is_file():
        with suppress(MissingFileError):
            if path := checkpoint.find(_TEMPLATE_FILE):
                return read_start(path, MAX_JSON_BYTES).decode(errors="replace")
        raise MissingFileError(
            f"{checkpoint} has no chat template; give it plain text, with `--raw` or `tokenizer.encode`"
        )

    def default(value: Any) -> Any:
        if isinstance(value, list):  # Several, by name.
            named = (item for item in value if isinstance(item, dict) and item.get("name") == "default")
            return next(named, {}).get("template")
        return value

    return str(
        default(config.get("chat_template", None, lambda v: isinstance(default(v), str), "a template"))
    )


def _read_token(config: Config, key: str) -> str:
    def content(value: Any) -> Any:
        return value.get("content") if isinstance(value, dict) else value

    return str(content(config.get(key, None, lambda value: isinstance(content(value), str), "a token")))
