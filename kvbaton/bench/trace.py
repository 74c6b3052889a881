"""Reads a trace of arrival times and lengths, in the CSV format of Azure's LLM inference traces."""

import csv
import io
import json
import re
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from kvbaton.errors import StartupError

COLUMNS = ("TIMESTAMP", "ContextTokens", "GeneratedTokens")
_TITLE_LINES = 20


@dataclass(frozen=True)
class Arrival:
    seconds: float
    """After the first arrival."""
    prompt_tokens: int
    output_tokens: int


def read_trace(path: Path) -> list[Arrival]:
    """In order of arrival."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from error
    # Only ASCII cells are read, so it does not matter which 8-bit encoding the others are in.
    lines = list(io.StringIO(data.decode(json.detect_encoding(data), errors="replace"), newline=None))
    start, delimiter, names = _find_header(lines, path)
    positions = [names.index(name.lower()) for name in COLUMNS]
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True)
    rows = []
    try:
        for cells in reader:
            if "".join(cells[len(names) :]).strip():  # Such as 1,234 without quotes.
                raise ValueError(f"it has {len(cells)} cells, but the header has {len(names)}")
            if "".join(cells).strip():
                when, prompt, output = (cells[i].strip() if i < len(cells) else "" for i in positions)
                rows.append((_time(when), _count(prompt, COLUMNS[1]), _count(output, COLUMNS[2])))
    except (ValueError, csv.Error) as error:
        raise StartupError(f"{path}, line {start + reader.line_num}: {error}") from error
    if not rows:
        raise StartupError(f"{path} has a header but no requests")
    rows.sort(key=lambda row: row[0])
    return [Arrival((when - rows[0][0]).total_seconds(), prompt, output) for when, prompt, output in rows]


def _find_header(lines: list[str], path: Path) -> tuple[int, str, list[str]]:
    """The number of the header's line, its delimiter, and its names in lower case."""
    wanted = [name.lower() for name in COLUMNS]
    for number, line in enumerate(lines[:_TITLE_LINES], 1):
        for delimiter in ",;\t|":
            cells = next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True), [])
            names = [re.sub("[^a-z0-9]", "", cell.lower()) for cell in cells]
            if all(names.count(name) == 1 for name in wanted):
                return number, delimiter, names
    raise StartupError(f"{path} must be a CSV file whose header names {', '.join(COLUMNS)}, each once")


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
