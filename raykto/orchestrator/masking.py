"""Secrets in text. Whatever leaves the job passes through `masked`: the log, `Output` and `Tracker` each call it."""

import os
import re
from typing import Any

# A password may hold any character but white space. The bounds keep the time linear in text that is all URIs.
_USERINFO = re.compile(r"(?<=://)[^\s?#:]{0,512}:\S{0,512}@(?=[\w.\[-])|(?<=://)[^\s/]{1,512}@")
_SECRET_NAME = r"[\w.-]{0,64}(?:token|secret|password|passwd|pwd|signature|credential|key|sig)[\w.-]{0,64}"
_QUERY = re.compile(rf"([?&;]{_SECRET_NAME}=)[^\s&]*[^\s&'\"]", re.IGNORECASE)
_SECRET_VARIABLE = re.compile(r"(^|_)(TOKEN|SECRET|PASSWORD|API_KEY|ACCESS_KEY)(_KEY|_ID)?$")


def _secret_values() -> list[str]:
    return [value for name, value in os.environ.items() if _SECRET_VARIABLE.search(name) and len(value) >= 8]


def _masked(value: Any, secrets: list[str]) -> Any:
    if isinstance(value, dict):
        return {key: _masked(each, secrets) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_masked(each, secrets) for each in value]
    if not isinstance(value, str):
        return value
    for secret in secrets:
        value = value.replace(secret, "***")
    return _QUERY.sub(r"\1***", _USERINFO.sub("***@", value))


def masked(value: Any) -> Any:
    """Text, or lists and dictionaries of it. Mask before cutting or quoting, which can hide a secret's shape."""
    return _masked(value, _secret_values())


def for_terminal(text: str) -> str:
    """Users' text may also hold escape sequences, which a terminal would obey."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], masked(text))
