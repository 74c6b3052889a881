"""The name of a request in its response and in the logs of every process that works on it."""

import re
import secrets

HEADER = "X-Request-Id"
_SANE = re.compile(r"[\w.:/+=@-]{1,128}", re.ASCII)


def request_id(given: object) -> str:
    """The client's own, unless it could be mistaken for something else in a log or a header."""
    return given if isinstance(given, str) and _SANE.fullmatch(given) else secrets.token_hex(16)
