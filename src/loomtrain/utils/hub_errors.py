"""Saying why a request to the Hugging Face Hub has failed, and what to do about it."""

from http import HTTPStatus
from typing import Any

from loomtrain.utils.repositories import Repository


def reason_of(error: BaseException) -> str:
    """Return on one line what the server has said, or else all that the library says."""
    response = response_in(error)
    if response is None:
        return " ".join(str(error).split()).removesuffix(".") or type(error).__name__
    status = f"{response.status_code} {response.reason_phrase}"
    message = response.headers.get("X-Error-Message") or _http_error_in(error).server_message
    return f"{status}: {message.removesuffix('.')}" if message else status


def advice_for(error: BaseException, repository: Repository) -> str:
    """Say what to do about a request that has failed."""
    import huggingface_hub as hub

    response = response_in(error)
    if isinstance(error, hub.errors.HFValidationError):
        return "Check the name."
    if isinstance(error, hub.errors.RevisionNotFoundError):
        return "Name a branch, a tag or a commit that it has."
    if response is None or is_busy(response.status_code):
        return f"Try again, or run `{_filling_command(repository)}` where the Hub can be reached."
    if response.status_code == HTTPStatus.FORBIDDEN:
        return "Ask for access on its page, and check that your token may read it."
    return "Check the name; a private or gated one needs `hf auth login`."


def is_about_the_hub(error: BaseException) -> bool:
    """Tell whether the Hub has refused or was out of reach, and did not send something unusable."""
    import huggingface_hub as hub

    out_of_reach = (ConnectionError, hub.errors.LocalEntryNotFoundError, hub.utils.httpx.HTTPError)
    return isinstance(error, out_of_reach) or response_in(error) is not None


def _filling_command(repository: Repository) -> str:
    """Return a command that puts the repository into the cache."""
    if repository.kind == "dataset":
        return "loomtrain preview"
    command = f"hf download {repository.name}"
    if repository.revision:
        command += f" --revision {repository.revision}"
    return command


def is_busy(status: int) -> bool:
    return status == HTTPStatus.TOO_MANY_REQUESTS or status >= HTTPStatus.INTERNAL_SERVER_ERROR


def response_in(error: BaseException) -> Any:
    """Return the answer with which the server has refused, or None if it gave none."""
    http_error = _http_error_in(error)
    return http_error.response if http_error else None


def _http_error_in(error: BaseException | None) -> Any:
    """Find the server's refusal, which the libraries wrap in errors of their own."""
    import huggingface_hub as hub

    while error is not None and not isinstance(error, hub.errors.HfHubHTTPError):
        error = error.__cause__
    return error
