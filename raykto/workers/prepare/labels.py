"""Thumbs and ratings, as people write them."""

import math
import re
from typing import Any

from raykto.workers.errors import BrokenRow, excerpt

_WORDS = {
    True: "true t yes y up thumbsup thumbup upvote like liked good positive pos desirable helpful + 👍 ✅ ✔ ✓",
    False: "false f no n down thumbsdown thumbdown downvote dislike disliked bad negative neg undesirable unhelpful "
    "👎 ❌ ✖ ✗",
}
_MEANINGS = {word: meaning for meaning, words in _WORDS.items() for word in words.split()}
_NUMBERS = {1.0: True, 0.0: False, -1.0: False}
_DECORATION = re.compile("[\\s_:\\-\ufe0f\U0001f3fb-\U0001f3ff]")  # separators, emoji style and skin tone


def _number(value: Any) -> float | None:
    try:
        number = float(str(value).replace("\N{MINUS SIGN}", "-").strip(": "))
    except ValueError:
        return None
    return number if math.isfinite(number) else None


def is_desirable(value: Any, threshold: float | None = None) -> bool:
    if isinstance(value, bool) and threshold is None:
        return value
    number = _number(value)
    shown = "null" if value is None else excerpt(repr(value), 80)
    if threshold is not None:
        if number is None:
            raise BrokenRow(f"the rating {shown} is not a number, which --label_threshold needs")
        return number >= threshold
    if number in _NUMBERS:
        return _NUMBERS[number]
    if isinstance(value, str) and (word := _DECORATION.sub("", value.casefold())) in _MEANINGS:
        return _MEANINGS[word]
    hint = "" if number is None else "; for ratings, give --label_threshold"
    raise BrokenRow(f"the label {shown} is neither up nor down (true/false, 1/0, 1/-1, yes/no, up/down{hint})")
