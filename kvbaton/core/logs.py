"""Log lines as text or as JSON objects. `extra=about(request_id)` ties one to a request."""

import json
import logging
import os
from datetime import UTC, datetime

FORMATS = ("text", "json")
_INHERITED = "KVBATON_RANKS_LOG_FORMAT"
requests = logging.getLogger("kvbaton.requests")
"""A line for each request on each process that it visits. Silent without --enable-log-requests."""


def about(request_id: str, **fields: object) -> dict[str, object]:
    return {"fields": {"request_id": request_id, **fields}}


def configure(process: str, form: str, *, level: int = logging.INFO, log_requests: bool = False) -> None:
    os.environ[_INHERITED] = form  # For the processes of other ranks.
    handler = logging.StreamHandler()
    handler.setFormatter(_Json(process) if form == "json" else _Text(process))
    logging.basicConfig(handlers=[handler])
    if form == "json":
        logging.captureWarnings(True)
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    for package in ("kvbaton", "prefiller", "decoder", "kv_messenger", "fabric_lib"):
        logging.getLogger(package).setLevel(level)
    requests.setLevel(logging.INFO if log_requests else logging.WARNING)


def inherited_format() -> str:
    """For a process that a node starts."""
    return os.environ.get(_INHERITED, FORMATS[0])


class _Text(logging.Formatter):
    def __init__(self, process: str) -> None:
        super().__init__(f"%(asctime)s {process} %(levelname)s %(message)s", "%H:%M:%S")

    def formatMessage(self, record: logging.LogRecord) -> str:
        line = super().formatMessage(record)
        if not (fields := getattr(record, "fields", None)):
            return line
        line += "".join(f" {key}={value}" for key, value in fields.items())
        # A client or a peer chose some of this, and must not be able to start a line.
        return line if line.isprintable() else repr(line)[1:-1]


class _Json(logging.Formatter):
    def __init__(self, process: str) -> None:
        super().__init__()
        self._process = process

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname,
            "process": self._process,
            "pid": record.process,
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line, default=str)
