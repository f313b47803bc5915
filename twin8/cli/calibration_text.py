"""Turns a file of text or of chats into samples of tokens, for `twin8 quantize --calibration`."""

import itertools
import json
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import torch

from twin8.common.errors import first_line, some_of
from twin8.hf.checkpoint import skeleton
from twin8.hf.checkpoint.source import Source

SAMPLES, LENGTH = 128, 2048
_FEWEST_TOKENS = 512
_MOST_CHARACTERS = 2**26  # the rest of a file is not read
_CHARACTERS_AT_ONCE = 2**16
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"')
_VISIBLE = re.compile(r"\S")


def text_of(path: Path) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(_MOST_CHARACTERS)
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        text = "\0"
    if "\0" in text:
        raise ValueError(
            f"{path} is not text in UTF-8; save it as plain text or JSON Lines in that"
        )
    if not _VISIBLE.search(text):
        raise ValueError(f"{path} is empty, and calibration needs text")
    return text


def tokenizer_of(source: Source, config: Any, files: Collection[str]) -> Any:
    """`files` are the model's companions, which are in its folder by now."""
    options = {"config": config, "trust_remote_code": False, "local_files_only": True}
    remedy = "Put its files beside the weights, or give tokens to twin8.freeze(calibration=...)."
    try:
        tokenizer = skeleton.library().AutoTokenizer.from_pretrained(source.folder, **options)
    except Exception as error:  # each tokenizer fails in its own way
        raise ValueError(
            f"{source.name} has no tokenizer that loads without code of its own, and calibration "
            f"needs one. {remedy} transformers said: {first_line(error)}"
        ) from error
    # Without files, transformers makes one that knows no word.
    vocabularies = {*tokenizer.vocab_files_names.values(), "tokenizer.json"}
    if tokenizer.vocab_files_names and vocabularies.isdisjoint(files):
        raise ValueError(f"{source.name} has no tokenizer, and calibration needs one. {remedy}")
    return tokenizer


def length_for(config: Any, asked: int | None) -> int:
    most = getattr(config.get_text_config(), "max_position_embeddings", None)
    if not (isinstance(most, int) and most > 0):
        return asked or LENGTH
    if asked and asked > most:
        raise ValueError(f"--sample-length is {asked}, but the model takes at most {most} tokens")
    return asked or min(LENGTH, most)


def samples_of(
    path: Path, text: str, tokenizer: Any, count: int, length: int
) -> list[torch.Tensor]:
    """Each is `[1, length]`, though the last may be shorter. They follow on from the file's start.

    Documents are joined, so that nothing is padded. A model that expects a first token gets it.
    """
    bos = tokenizer.bos_token_id
    start = [bos] if tokenizer.encode("a")[:1] == [bos] and length > 1 else []
    room = length - len(start)
    tokens = [*itertools.islice(_tokens(path, text, tokenizer), count * room)]
    if len(tokens) < min(_FEWEST_TOKENS, count * room):
        raise ValueError(
            f"{path} has only {len(tokens)} tokens, and calibration needs at least "
            f"{_FEWEST_TOKENS}; give more text"
        )
    return [torch.tensor([start + tokens[i : i + room]]) for i in range(0, len(tokens), room)]


def _tokens(path: Path, text: str, tokenizer: Any) -> Iterator[int]:
    def encoded(text: str) -> Iterator[int]:
        for i in range(0, len(text), _CHARACTERS_AT_ONCE):
            piece = text[i : i + _CHARACTERS_AT_ONCE]
            yield from tokenizer.encode(piece, add_special_tokens=False, verbose=False)

    if not (path.suffix.lower() in _JSON_SUFFIXES or _JSON_START.match(text)):
        yield from encoded(text)
        return
    for place, record in _records(path, text):
        fields = record if isinstance(record, dict) else {"text": record}
        if fields.get("messages"):
            yield from encoded(_whole(_chat(place, fields, tokenizer)))
        elif fields.keys().isdisjoint(("text", "messages")):
            raise ValueError(
                f'{place} needs "text" or "messages", but has {some_of(fields) or "no key"}'
            )
        elif not isinstance(document := fields.get("text"), str | None):
            raise ValueError(f"the text in {place} must be a string, but is {document!r:.40}")
        elif document and document.strip():
            yield from encoded(_whole(document))
            yield from [tokenizer.eos_token_id] * (tokenizer.eos_token_id is not None)


def _whole(text: str) -> str:
    """JSON can hold half of a character, as scraped text does, and a tokenizer cannot."""
    return text.encode(errors="replace").decode()


def _records(path: Path, text: str) -> Iterator[tuple[str, Any]]:
    """Each with its place. They may take several lines each, or be in a list."""
    decoder, end, line = json.JSONDecoder(), 0, 1
    while found := _VISIBLE.search(text, end):
        line += text.count("\n", end, found.start())
        try:
            value, end = decoder.raw_decode(text, found.start())
        except (ValueError, RecursionError) as error:
            cut = f" in the {_MOST_CHARACTERS:,} characters that are read; use JSON Lines"
            cut *= len(text) == _MOST_CHARACTERS
            raise ValueError(f"{path} is not valid JSON{cut}: {error}") from None
        if isinstance(value, list):
            yield from ((f"item {i} of {path}", each) for i, each in enumerate(value, 1))
        else:
            yield f"line {line} of {path}", value
        line += text.count("\n", found.start(), end)


def _chat(place: str, record: dict[str, Any], tokenizer: Any) -> str:
    messages = record["messages"]
    if not (isinstance(messages, list) and all(map(_is_message, messages))):
        raise ValueError(f'the "messages" in {place} must be objects with a "role" and a "content"')
    if not tokenizer.chat_template:
        raise ValueError(f'{place} is a chat, but the model has no chat template; give "text"')
    try:
        return str(tokenizer.apply_chat_template(messages, record.get("tools"), tokenize=False))
    except Exception as error:  # a template raises what it likes
        raise ValueError(
            f"the model's chat template refuses {place}: {first_line(error)}"
        ) from error


def _is_message(message: object) -> bool:
    has_role = isinstance(message, dict) and "role" in message
    return has_role and ("content" in message or "tool_calls" in message)  # type: ignore[operator]
