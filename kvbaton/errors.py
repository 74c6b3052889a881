"""The public name of the error that a failed request raises."""

from kvbaton.core.errors import RequestError

__all__ = ["RequestError"]
