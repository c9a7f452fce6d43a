"""Repeats a request while a server or the network fails for a while."""

import logging
from collections.abc import Callable
from typing import Literal, TypeVar

# The pauses double from one second up to the longest. They come on top of the client's own retries.
MAX_ATTEMPTS = 36
LONGEST_PAUSE_SECONDS = 30
# The Hub's client has used httpx, requests and Python's own errors, and they share no base class.
NETWORK_ERRORS = {"TransportError", "ChunkedEncodingError", "Timeout", "ConnectionError", "TimeoutError"}

Result = TypeVar("Result")
logger = logging.getLogger(__name__)
_has_connected = False


def outage_kind(error: BaseException | None) -> Literal["server", "network"] | None:
    """Which of the two has failed. It is None for an error that waiting will not mend."""
    while error is not None:
        response = getattr(error, "response", None)
        status = getattr(response, "status_code", None)
        if status:
            may_pass = status in (408, 429) or status >= 500
            return "server" if may_pass else None
        if any(kind.__name__ in NETWORK_ERRORS for kind in type(error).__mro__):
            return "network"
        error = error.__cause__
    return None


def first_line(error: Exception) -> str:
    line = str(error).strip().partition("\n")[0]
    return line.rstrip(".") or type(error).__name__


def _is_worth_retrying(error: BaseException) -> bool:
    kind = outage_kind(error)
    if kind == "network":
        return _has_connected  # a process that has never had a network is simply offline
    return kind == "server"


def with_retries(request: Callable[[], Result], name: str) -> Result:
    """The result of `request`, which is repeated through an outage. `name` is what it asks for."""
    import tenacity  # local files should not pay for this import

    global _has_connected

    def announce(state: tenacity.RetryCallState) -> None:
        # This is logged and is no SetupWarning, which the cache would hold back and repeat at every use.
        if state.attempt_number == 1:
            minutes = MAX_ATTEMPTS * LONGEST_PAUSE_SECONDS // 60
            logger.warning("cannot reach %s. Trying again for about %d minutes", name, minutes)

    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(_is_worth_retrying),
        wait=tenacity.wait_exponential(max=LONGEST_PAUSE_SECONDS),
        stop=tenacity.stop_after_attempt(MAX_ATTEMPTS),
        before_sleep=announce,
        reraise=True,
    )
    result = retrying(request)
    _has_connected = True
    return result
