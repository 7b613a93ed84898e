"""Error replies, with the statuses and bodies of Text Embeddings Inference (TEI)."""

import traceback
from pathlib import Path

from typing_extensions import TypedDict

from snugfit.core.console import log
from snugfit.core.errors import UserError

ERROR_TYPES = {
    400: "Empty",
    401: "Unauthorized",
    403: "Forbidden",
    404: "NotFound",
    405: "MethodNotAllowed",
    408: "Timeout",
    413: "Validation",
    422: "Validation",
    424: "Backend",
    429: "Overloaded",
}
HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class Error(TypedDict):
    error: str
    error_type: str


class OpenAIError(TypedDict):
    message: str
    code: int
    type: str


class Refusal(UserError):
    """An error that the client is told of. It may quote the request, so it is never logged."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status

    @classmethod
    def of(cls, error: BaseException) -> "Refusal":
        """Word any error for the client. An unexpected one is logged, without its message."""
        if isinstance(error, UserError):
            return error if isinstance(error, Refusal) else cls(422, str(error))
        name, last = type(error).__name__, traceback.extract_tb(error.__traceback__)[-1]
        log.warning(f"A request failed with {name} at {Path(last.filename).name}:{last.lineno}.")
        return cls(424, f"The model failed on this request, with {name}.")

    def body(self, is_openai: bool = False) -> Error | OpenAIError:
        if is_openai:
            return OpenAIError(message=str(self), code=self.status, type=ERROR_TYPES[self.status])
        return Error(error=str(self), error_type=ERROR_TYPES[self.status])


def too_many(count: int, what: str, limit: int, flag: str) -> Refusal:
    return Refusal(
        422,
        f"The request has {count:,} {what} to read, but the limit is {limit:,}. Split it, or "
        f"start the server with a higher {flag}.",
    )
