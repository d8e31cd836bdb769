"""The Hub client with a deadline on every request, and retries for what may pass."""

import logging
import random
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from functools import cache
from typing import Any, TypeVar

from huggingface_hub import HfApi, constants, get_session, set_client_factory
from huggingface_hub.errors import HfHubHTTPError, OfflineModeIsEnabled
from huggingface_hub.utils import httpx  # type: ignore[attr-defined]

from tuneline.errors import TunelineError

log = logging.getLogger(__name__)
T = TypeVar("T")

# Seconds of silence, not of transfer. The Hub can think for minutes over a large commit.
SILENCE = {"connect": 15.0, "read": 300.0, "write": 300.0, "pool": 300.0}
FIRST_PAUSE = 1.0
LONGEST_PAUSE = 300.0


class Unreachable(TunelineError):
    """The Hub gave no usable answer. The same request may work later."""

    default_id = "hub-unreachable"

    def __init__(self, reason: str) -> None:
        super().__init__(
            f"{constants.ENDPOINT}: {reason}.", "Check the network, then run the command again."
        )


def _limit_silence(request: Any) -> None:
    asked = request.extensions.get("timeout", {})
    request.extensions["timeout"] = {
        phase: min(asked.get(phase) or limit, limit) for phase, limit in SILENCE.items()
    }


@cache
def _install_deadlines() -> None:
    # The client passes timeout=None on many calls, which would override a default on the session.
    hooks = {"request": [*get_session().event_hooks["request"], _limit_silence]}
    set_client_factory(lambda: httpx.Client(event_hooks=hooks, follow_redirects=True))


def connect() -> HfApi:
    _install_deadlines()
    return HfApi(library_name="tuneline")


def offline() -> bool:
    return constants.is_offline_mode()


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _response(error: BaseException) -> Any:
    return next((e.response for e in _causes(error) if isinstance(e, HfHubHTTPError)), None)


def status_of(error: BaseException) -> int | None:
    """The HTTP status behind an error, which the client wraps in several ways."""
    response = _response(error)
    return None if response is None else response.status_code


def words_of(error: BaseException) -> str:
    """The Hub's own explanation. The error's text is avoided: it can hold a signed URL."""
    cause = next((e for e in _causes(error) if isinstance(e, HfHubHTTPError)), None)
    if cause is None:
        return type(list(_causes(error))[-1]).__name__
    said = " ".join((cause.server_message or "").split())[:300].rstrip(".")
    return f"HTTP {cause.response.status_code}" + (f", {said}" if said else "")


def may_pass(error: BaseException) -> bool:
    if status := status_of(error):
        return status in (408, 429) or status >= 500
    return any(
        isinstance(cause, httpx.TransportError | ConnectionError | TimeoutError)
        for cause in _causes(error)
    )


def _pause(error: BaseException, attempt: int) -> float:
    response = _response(error)
    asked = "" if response is None else response.headers.get("Retry-After", "")
    backoff = FIRST_PAUSE * 2**attempt * random.uniform(1, 1.5)
    return min(float(asked) if asked.isdecimal() else backoff, LONGEST_PAUSE)


def within(seconds: float, work: Callable[[], T]) -> T:
    """Give up on `work` after `seconds`. It is left behind on a thread that exit does not await."""
    outcome: Future[T] = Future()

    def attempt() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=attempt, daemon=True)
    thread.start()
    thread.join(seconds)
    if not outcome.done():
        raise Unreachable(f"no result within {seconds:g} s")
    return outcome.result()


def persist(
    work: Callable[[], T], *, attempts: int = 6, passing: Callable[[BaseException], bool] = may_pass
) -> T:
    """Repeat `work` after 429, 5xx and network errors, as long as the Hub asks or backing off."""
    attempt = 0
    while True:
        try:
            return work()
        except Exception as error:
            if any(isinstance(cause, OfflineModeIsEnabled) for cause in _causes(error)):
                raise Unreachable("not asked, because HF_HUB_OFFLINE is set") from None
            if not passing(error):
                raise
            if attempt + 1 >= attempts:
                raise Unreachable(f"gave up after {attempts} tries ({words_of(error)})") from None
            seconds = _pause(error, attempt)
            log.info("The Hub failed (%s). Trying again in %.0f s.", words_of(error), seconds)
            time.sleep(seconds)
            attempt += 1
