"""The errors that users see. Each message names the thing, the cause and the way out."""

import logging
from concurrent.futures import Future
from typing import Any

import grpc

log = logging.getLogger(__name__)


class StartupError(Exception):
    """A process cannot start. The CLI prints the message without a traceback."""


class RequestError(Exception):
    """One request fails; the others go on."""

    def __init__(self, message: str, code: grpc.StatusCode = grpc.StatusCode.INVALID_ARGUMENT) -> None:
        super().__init__(message)
        self.code = code


def outcome(work: Future[Any] | None) -> Any:
    """Of what another thread did for a request, if anything. However that failed, only the request fails."""
    try:
        return work.result() if work else None
    except RequestError:
        raise
    except Exception as error:
        log.exception("cannot prepare a request")
        message = f"a node could not prepare the request ({type(error).__name__}); its log says more"
        raise RequestError(message, grpc.StatusCode.INTERNAL) from error


def problem_and_path(error: Exception, root: str = "") -> tuple[str, str]:
    """Splits what msgspec says, such as "Expected `int`, got `str` - at `$.n`". `root` stands for the `$`."""
    problem, _, where = str(error).partition(" - at `$")
    return problem, (root + where.removesuffix("`")).lstrip(".")
