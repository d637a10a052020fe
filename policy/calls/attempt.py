"""One attempt to deliver a call, and its result in words that hold no secret."""

import contextlib
import http.client
import os
import socket
import ssl
import time
from dataclasses import dataclass
from email.utils import mktime_tz, parsedate_tz
from urllib.error import URLError

from decamp.events.calls import Call
from decamp.events.values import format_size
from decamp.policy.calls import bodies, post, secret_files
from decamp.rules.schema import Webhook

_BODIES = {"cloudevents": bodies.cloud_event, "slack": bodies.slack_message}
_ABOUT_ONE_CALL = (400, 409, 413, 422, 500)
_LONGEST_RETRY_AFTER = 600.0


@dataclass(frozen=True, slots=True)
class Result:
    error: str = ""
    """Empty if the call was delivered."""
    rejected: bool = False
    """The receiver is up, and may well take other calls."""
    retry_after: float = 0.0


def attempt(call: Call, webhook: Webhook, source: str, seconds: float) -> Result:
    """It blocks, and never raises: an exception's text could hold the address or the token."""
    try:
        content_type, body = _BODIES[webhook.format](call, source)
        url = secret_files.address(webhook)
        headers = {"Content-Type": content_type, "User-Agent": "decamp"}
        if token := secret_files.token(webhook):
            headers["Authorization"] = f"Bearer {token}"
        status, retry_after = post.post(url, headers, body, seconds)
    except Exception as error:
        return Result(_cause(error.reason if isinstance(error, URLError) else error))
    if 200 <= status < 300:
        return Result()
    return Result(_refusal(status), status in _ABOUT_ONE_CALL, _seconds(retry_after or ""))


def _refusal(status: int) -> str:
    words = f"the receiver answered {status} {http.client.responses.get(status, '')}".strip()
    if 300 <= status < 400:
        return f"{words}; no redirect is followed, so give the final address"
    if status in (401, 403):
        return f"{words}; check the token"
    return f"{words}; check the address" if status in (404, 405, 410) else words


def _seconds(retry_after: str) -> float:
    """The header holds a number of seconds or a date."""
    with contextlib.suppress(ValueError, OverflowError):
        date = parsedate_tz(retry_after)
        seconds = mktime_tz(date) - time.time() if date else int(retry_after)
        return max(0.0, min(seconds, _LONGEST_RETRY_AFTER))
    return 0.0


def _cause(error: object) -> str:
    match error:
        case secret_files.UnusableFile():
            return str(error)
        case TimeoutError():
            return "the receiver did not answer in time"
        case post.HeadTooLong() | http.client.LineTooLong():
            return f"the receiver's headers are over the limit of {format_size(post.LONGEST_HEAD)}"
        case socket.gaierror():
            return f"the receiver's host name cannot be resolved: {error.strerror}"
        case ssl.SSLCertVerificationError():
            why = error.verify_message.partition(",")[0]  # The host's name may follow.
            return f"the receiver's certificate is refused ({why}); SSL_CERT_FILE can name its CA"
        case ssl.SSLError():
            return f"TLS with the receiver failed ({error.reason}); check that it serves https"
        case http.client.RemoteDisconnected():
            return "the receiver closed the connection without an answer"
        case OSError(errno=int(number)):
            return f"the connection to the receiver failed: {os.strerror(number)}"
        case OSError():
            return "the proxy refused to connect; check https_proxy and no_proxy"
        case http.client.InvalidURL() | UnicodeError():
            return "the host name of the receiver or of the proxy is not valid"
        case http.client.HTTPException():
            return "the receiver's answer is not valid HTTP; check the address's scheme and port"
    return f"the call could not be sent ({type(error).__name__})"
