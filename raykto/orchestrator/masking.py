"""Secrets in text. Whatever leaves the job passes through `masked`: the log, `Output` and `Tracker` each call it."""

import os
import re
from typing import Any

_URI = re.compile(r"://\S+")
_HOST = re.compile(r"@(?=[\w.\[-])")
_USER_AND_COLON = re.compile(r"://(?=[^?#:]*:)")
_TOKEN_AS_USER = re.compile(r"(?<=://)[^/]+@")
_SECRET_NAME = r"[\w.-]{0,64}(?:token|secret|password|passwd|pwd|signature|credential|key|sig)[\w.-]{0,64}"
_QUERY = re.compile(rf"([?&;]{_SECRET_NAME}=)[^\s&]*[^\s&'\"]", re.IGNORECASE)
_SECRET_VARIABLE = re.compile(r"(^|_)(TOKEN|SECRET|PASSWORD|API_KEY|ACCESS_KEY)(_KEY|_ID)?$")


def _secret_values() -> list[str]:
    return [value for name, value in os.environ.items() if _SECRET_VARIABLE.search(name) and len(value) >= 8]


def _without_credentials(uri: re.Match[str]) -> str:
    """A password may be of any length, and hold any character but white space: it runs to the last host."""
    text = uri[0]
    host = max((mark.start() for mark in _HOST.finditer(text)), default=0)
    if user := _USER_AND_COLON.search(text, 0, host):
        text = f"{text[: user.end()]}***{text[host:]}"
    return _TOKEN_AS_USER.sub("***@", text)


def _masked(value: Any, secrets: list[str]) -> Any:
    if isinstance(value, dict):
        return {key: _masked(each, secrets) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_masked(each, secrets) for each in value]
    if not isinstance(value, str):
        return value
    for secret in secrets:
        value = value.replace(secret, "***")
    return _QUERY.sub(r"\1***", _URI.sub(_without_credentials, value))


def masked(value: Any) -> Any:
    """Text, or lists and dictionaries of it. Mask before cutting or quoting, which can hide a secret's shape."""
    return _masked(value, _secret_values())


def for_terminal(text: str) -> str:
    """Users' text may also hold escape sequences, which a terminal would obey."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], masked(text))
