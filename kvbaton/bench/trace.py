"""Reads a trace of arrival times and lengths: Azure's CSV or Mooncake's JSON lines, told apart by content."""

import csv
import gzip
import io
import json
import math
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from kvbaton.core.errors import StartupError

COLUMNS = ("TIMESTAMP", "ContextTokens", "GeneratedTokens")
KEYS = ("timestamp", "input_length", "output_length")
BLOCK_TOKENS = 512
"""What one of Mooncake's hash ids stands for."""
_TITLE_LINES = 20
_BETWEEN_RECORDS = re.compile(r"(?:[\s,\[\]\ufeff\x1a\x1e]|(?:#|//).*)*")


@dataclass(frozen=True)
class Arrival:
    seconds: float
    """After the first arrival."""
    prompt_tokens: int
    output_tokens: int
    blocks: tuple[int, ...] = ()
    """Names the prompt's first blocks. Prompts are equal for as long as these are."""
    block_tokens: int = BLOCK_TOKENS


def read_trace(path: Path) -> list[Arrival]:
    """In order of arrival."""
    try:
        data = path.read_bytes()
        data = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
    except (OSError, EOFError, zlib.error) as error:
        raise StartupError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from error
    # Only ASCII cells are read, so it does not matter which 8-bit encoding the others are in.
    text = io.StringIO(data.decode(json.detect_encoding(data), errors="replace"), newline=None).read()
    read = _read_json if text.startswith("{", _next_record(text, 0)) else _read_csv
    arrivals = sorted(read(text, path), key=lambda arrival: arrival.seconds)
    if not arrivals:
        raise StartupError(f"{path} has a header but no requests")
    return [replace(each, seconds=round(each.seconds - arrivals[0].seconds, 6)) for each in arrivals]


def _read_json(text: str, path: Path) -> Iterator[Arrival]:
    """One object after another, on a line each or not, in an array or not."""
    decode = json.JSONDecoder().raw_decode
    end = 0
    names: dict[tuple[int, str], int] = {}
    while (start := _next_record(text, end)) < len(text):
        try:
            record, end = decode(text, start)
            if not isinstance(record, dict):
                raise ValueError(f"a request must be an object with {', '.join(KEYS)}")
            record = {key.strip().lower(): value for key, value in record.items()}
            if missing := [key for key in KEYS if record.get(key) is None]:
                raise ValueError(f"it has no {missing[0]}; a request needs {', '.join(KEYS)}")
            prompt, output = (_count(str(record[key]).strip(), key) for key in KEYS[1:])
            seconds = _milliseconds(record["timestamp"]) / 1000
            yield Arrival(seconds, prompt, output, _blocks(record.get("hash_ids"), prompt, names))
        except (ValueError, RecursionError) as error:
            cause = f"not valid JSON ({error.msg})" if isinstance(error, json.JSONDecodeError) else error
            line = text.count("\n", 0, start) + 1
            raise StartupError(f"{path}, line {line}: {cause}") from error


def _next_record(text: str, position: int) -> int:
    between = _BETWEEN_RECORDS.match(text, position)
    return between.end() if between else position


def _milliseconds(value: Any) -> float:
    try:
        if 0 <= float(str(value)) < 1e14:
            return float(value)
    except ValueError:
        pass
    raise ValueError(f"timestamp is {value!r:.40}; write a number of milliseconds")


def _blocks(ids: Any, prompt_tokens: int, names: dict[tuple[int, str], int]) -> tuple[int, ...]:
    """Renumbered, so that a name stands for its block and all before it even where the ids do not."""
    if ids is None:
        return ()
    if not isinstance(ids, list) or not all(type(each) in (int, float, str) for each in ids):
        raise ValueError(f"hash_ids is {ids!r:.40}; write a list of integers")
    if len(ids) > math.ceil(prompt_tokens / BLOCK_TOKENS) + 1:
        raise ValueError(f"{len(ids)} hash_ids of {BLOCK_TOKENS} tokens do not fit in {prompt_tokens} tokens")
    blocks = [-1]
    for each in ids:
        blocks.append(names.setdefault((blocks[-1], str(each).strip().removesuffix(".0")), len(names)))
    return tuple(blocks[1:])


def _read_csv(text: str, path: Path) -> Iterator[Arrival]:
    lines = list(io.StringIO(text))
    start, delimiter, names = _find_header(lines, path)
    positions = [names.index(name.lower()) for name in COLUMNS]
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True)
    first = None
    try:
        for cells in reader:
            if "".join(cells[len(names) :]).strip():  # Such as 1,234 without quotes.
                raise ValueError(f"it has {len(cells)} cells, but the header has {len(names)}")
            if "".join(cells).strip():
                when, prompt, output = (cells[i].strip() if i < len(cells) else "" for i in positions)
                first = first or _time(when)
                seconds = (_time(when) - first).total_seconds()
                yield Arrival(seconds, _count(prompt, COLUMNS[1]), _count(output, COLUMNS[2]))
    except (ValueError, csv.Error) as error:
        raise StartupError(f"{path}, line {start + reader.line_num}: {error}") from error


def _find_header(lines: list[str], path: Path) -> tuple[int, str, list[str]]:
    """The number of the header's line, its delimiter, and its names in lower case."""
    wanted = [name.lower() for name in COLUMNS]
    for number, line in enumerate(lines[:_TITLE_LINES], 1):
        for delimiter in ",;\t|":
            cells = next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True), [])
            names = [re.sub("[^a-z0-9]", "", cell.lower()) for cell in cells]
            if all(names.count(name) == 1 for name in wanted):
                return number, delimiter, names
    raise StartupError(
        f"{path} must be a CSV file whose header names {', '.join(COLUMNS)}, each once, "
        f"or JSON lines with {', '.join(KEYS)}"
    )


def _time(text: str) -> datetime:
    try:
        when = datetime.fromisoformat(text.replace("/", "-").removesuffix(" UTC"))
    except ValueError:
        raise ValueError(f"TIMESTAMP is {text!r:.40}; write it like 2023-11-16 18:15:46.680") from None
    return when if when.tzinfo else when.replace(tzinfo=UTC)


def _count(text: str, column: str) -> int:
    # "1.000" may be one or a thousand, so three zeros are not taken for a fraction.
    match = re.fullmatch(r"\+?([0-9]{1,8})(?:[.,]00?)?", text)
    if not match or not int(match[1]):
        raise ValueError(f"{column} is {text!r:.40}; write a positive integer with no separators")
    return int(match[1])
