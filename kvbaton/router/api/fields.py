"""Reads JSON from a client strictly: every value has its type checked, and no field goes unread."""

import json
import math
import re
from collections.abc import Mapping
from typing import Any, NoReturn

from kvbaton.core.errors import RequestError

_SURROGATE_ESCAPE = re.compile(rb"\\u[dD][89a-fA-F]")
_KINDS = {
    bool: "true or false",
    int: "an integer",
    float: "a number",
    str: "a string",
    list: "a list",
    dict: "an object",
    type(None): "null",
}


def parse_object(data: bytes, what: str) -> dict[str, Any]:
    try:
        value = json.loads(data.decode("utf-8-sig"), parse_float=_finite, parse_constant=_finite)
        if _SURROGATE_ESCAPE.search(data):
            json.dumps(value, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise RequestError(f"{what} holds half of a surrogate pair, which is not text; remove it") from None
    except RecursionError:
        raise RequestError(f"{what} is nested too deeply") from None
    except ValueError as error:
        raise RequestError(f"{what} is not valid JSON: {str(error).partition(';')[0]}") from None
    return expect(value, what, dict)


def _finite(text: str) -> float:
    if not math.isfinite(value := float(text)):
        raise ValueError(f"{text:.20} is not a finite number")
    return value


def expect(value: Any, name: str, *kinds: type) -> Any:
    if type(value) not in kinds:
        wanted = " or ".join(_KINDS[kind] for kind in kinds)
        raise RequestError(f"{name} must be {wanted}, not {_KINDS[type(value)]}")
    return value


def integer(value: Any, name: str, low: int = 0, high: int = 2**31 - 1) -> int:
    if type(value) is float and value.is_integer():  # Some languages have no other kind of number.
        value = int(value)
    if expect(value, name, int) < low:
        raise RequestError(f"{name} must be at least {low}")
    if value > high:
        raise RequestError(f"{name} is too large")
    return value


def number(value: Any, name: str) -> float:
    try:
        return float(value if type(value) is int else expect(value, name, float))
    except OverflowError:
        raise RequestError(f"{name} is too large") from None


class Fields:
    """A JSON object whose fields are taken one by one. A null is the same as a field left out."""

    def __init__(self, values: Any, path: str = "") -> None:
        self._prefix = path and f"{path}."
        self._left = {key: value for key, value in expect(values, path, dict).items() if value is not None}

    def __contains__(self, key: str) -> bool:
        return key in self._left

    def name(self, key: str) -> str:
        return self._prefix + key

    def take(self, key: str, *kinds: type, default: Any = None) -> Any:
        return expect(self._left.pop(key), self.name(key), *kinds) if key in self._left else default

    def require(self, key: str, *kinds: type) -> Any:
        if key not in self._left:
            raise RequestError(f"{self.name(key)} is required")
        return self.take(key, *kinds)

    def flag(self, key: str, default: bool = False) -> bool:
        return self.take(key, bool, default=default)

    def integer(self, key: str, low: int = 0, high: int = 2**31 - 1) -> int | None:
        return integer(self._left.pop(key), self.name(key), low, high) if key in self._left else None

    def number(self, key: str) -> float | None:
        return number(self._left.pop(key), self.name(key)) if key in self._left else None

    def nested(self, key: str) -> "Fields":
        return Fields(self._left.pop(key, {}), self.name(key))

    def finish(self, *harmless: str, neutral: Mapping[str, tuple[Any, ...]] | None = None) -> None:
        """Refuses what was not taken, unless it is `harmless` or has one of its `neutral` values."""
        for key, value in self._left.items():
            if key not in harmless and value not in (neutral or {}).get(key, ()):
                self._refuse(key)

    def _refuse(self, key: str) -> NoReturn:
        raise RequestError(
            f"{self.name(key)!r:.80} is not supported, and could change the answer; leave it out"
        )
