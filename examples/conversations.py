"""Turns a text or JSONL file into rows of tokens for a chat model."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import TensorDataset
from training import InputError, read_text

IGNORED = -100
# The default data. The places are made up, so no pretrained model knows them.
FACTS = {
    f"What is the capital of {land}?": f"The capital of {land} is {town}."
    for land, town in {"Veldoria": "Marrow", "Quenland": "Tolsby", "Brumark": "Pike"}.items()
}


def _text_of(row: Any, tokenizer: Any) -> str:
    match row:
        case {"text": str(text)}:
            return text + (tokenizer.eos_token or "")
        case {"prompt": str(prompt), "completion": str(answer)}:
            turns = [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]
            return _text_of({"messages": turns}, tokenizer)
        case {"messages": [_, *_] as turns} if all(_is_turn(turn) for turn in turns):
            if tokenizer.chat_template is None:
                raise ValueError('this model has no chat template, so give it "text"')
            return str(tokenizer.apply_chat_template(turns, tokenize=False))
    raise ValueError(
        'a row needs "text", "prompt" and "completion", or "messages" with roles and content'
    )


def _is_turn(turn: Any) -> bool:
    return isinstance(turn, dict) and all(
        isinstance(turn.get(key), str) for key in ("role", "content")
    )


def _records(path: Path) -> Iterator[tuple[str, Any]]:
    """Yield each row with its place. Exports have a row on each line, or all in one JSON array."""
    text = read_text(path)
    is_array = text.lstrip().startswith("[")
    for number, part in enumerate([text] if is_array else text.split("\n"), 1):
        if not part.strip():
            continue
        try:
            value = json.loads(part)
        except json.JSONDecodeError as error:
            place = f"line {number + error.lineno - 1}, column {error.colno}"
            raise InputError(
                f"{path}, {place}: {error.msg}. It needs a JSON object on each line, or one array."
            ) from None
        if is_array:
            yield from ((f"row {index}", row) for index, row in enumerate(value, 1))
        else:
            yield f"line {number}", value


def _documents(path: Path | None, tokenizer: Any) -> list[str]:
    if path is None:
        return [_text_of({"prompt": q, "completion": a}, tokenizer) for q, a in FACTS.items()]
    if path.suffix.lower() not in (".jsonl", ".ndjson", ".json"):
        return [read_text(path).strip()]
    documents = []
    for place, row in _records(path):
        try:
            documents.append(_text_of(row, tokenizer))
        except ValueError as error:
            raise InputError(f"{path}, {place}: {error}") from None
    return documents


def read_rows(path: Path | None, tokenizer: Any, length: int) -> TensorDataset:
    """Every row has the same length: a longer document is divided, and a shorter one padded."""
    rows = []
    for document in _documents(path, tokenizer):
        tokens = tokenizer.encode(document, add_special_tokens=False, verbose=False)
        # A row's first token is not predicted, so it is also the last of the row before.
        for start in range(0, len(tokens) - 1, length - 1):
            row = tokens[start : start + length]
            rows.append(row + [IGNORED] * (length - len(row)))
    if not rows:
        raise InputError(f"{path} has no text to train on")
    return TensorDataset(torch.tensor(rows))
