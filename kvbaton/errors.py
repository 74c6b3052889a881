"""The errors that users see. Each message names the thing, the cause and the way out."""

import grpc


class StartupError(Exception):
    """A process cannot start. The CLI prints the message without a traceback."""


class RequestError(Exception):
    """One request fails; the others go on."""

    def __init__(self, message: str, code: grpc.StatusCode = grpc.StatusCode.INVALID_ARGUMENT) -> None:
        super().__init__(message)
        self.code = code
