"""The errors that users see. Each message names the thing, the cause and the way out."""

import logging
from concurrent.futures import Future
from typing import TypeVar

import grpc

T = TypeVar("T")
log = logging.getLogger(__name__)


class StartupError(Exception):
    """A process cannot start. The CLI prints the message without a traceback."""


class RequestError(Exception):
    """One request fails; the others go on."""

    def __init__(self, message: str, code: grpc.StatusCode = grpc.StatusCode.INVALID_ARGUMENT) -> None:
        super().__init__(message)
        self.code = code


def outcome(work: Future[T]) -> T:
    """Of what another thread did for a request. However that failed, it fails only the request."""
    try:
        return work.result()
    except RequestError:
        raise
    except Exception as error:
        log.exception("cannot prepare a request")
        message = f"a node could not prepare the request ({type(error).__name__}); its log says more"
        raise RequestError(message, grpc.StatusCode.INTERNAL) from error
