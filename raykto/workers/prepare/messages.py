"""Prompts, answers and tools in any dialect, as the text or messages that chat templates take."""

import ast
import json
import re
from typing import Any

from raykto.workers.errors import BrokenRow, excerpt
from raykto.workers.records import Message, Text

_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython")},
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model"), "assistant"),
    **dict.fromkeys(("observation", "function"), "tool"),
    "function_call": "function_call",
}
_ENCODED_MESSAGES = re.compile(r"""\s*\[?\s*\{\s*["'](role|content|from|value)["']\s*:""")
_NAMES_SPEAKER = re.compile(r"""["'](role|from)["']\s*:""")
MEDIA_COLUMNS = ("image", "images", "video", "videos", "audio", "audios")


def refuse_media(what: str) -> BrokenRow:
    return BrokenRow(f"it holds {what}, and raykto trains on text only: no images, audio or video")


def decode(value: Any, name: str) -> Any:
    """A structure that a table holds as text: JSON, or the Python spelling that pandas writes."""
    if not isinstance(value, str):
        return value
    if not value.strip():
        return None
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(value)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    raise BrokenRow(f"`{name}` is not valid JSON")


def decode_cell(cell: str) -> Any:
    """A cell stays text unless it plainly holds messages."""
    if _ENCODED_MESSAGES.match(cell) and _NAMES_SPEAKER.search(cell) and cell.rstrip()[-1] in "]}":
        return decode(cell, excerpt(cell, 30) + "...")
    return cell


def turn(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def as_turns(text: Text, role: str) -> list[Message]:
    return [turn(role, text)] if isinstance(text, str) else text


def _content(content: Any) -> str:
    """Text parts are joined: most templates would print the list itself, or fail on it."""
    if isinstance(content, str):
        return content
    if isinstance(content, int) and not isinstance(content, bool):
        return str(content)
    if not isinstance(content, list):
        raise BrokenRow(f"expected text or messages, found {excerpt(repr(content), 60)}")
    texts = []
    for part in content:
        if isinstance(part, dict) and part.get("type") not in (None, "text", "input_text", "output_text"):
            raise refuse_media(f"a content part of type {part['type']!r}")
        text = part.get("text") if isinstance(part, dict) else part
        if not isinstance(text, str):
            raise BrokenRow(f"a content part has no text: {excerpt(repr(part), 60)}")
        texts.append(text)
    return "".join(texts)


def _tool_call(call: Any) -> Message:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or "name" not in function:
        raise BrokenRow(f"a tool call has no name: {excerpt(repr(call), 60)}")
    if isinstance(function.get("arguments"), str):
        # OpenAI stores arguments as JSON text, and templates would encode that a second time. A model's
        # malformed call is fair feedback, so it stays as written.
        try:
            function = {**function, "arguments": json.loads(function["arguments"])}
        except ValueError:
            return dict(call)
    return {**call, "function": function} if "function" in call else function


def _message(message: Any) -> Message:
    if not isinstance(message, dict) or not (message.get("role") or message.get("from")):
        raise BrokenRow(f"a message needs `role` and `content`, or `from` and `value`: {excerpt(repr(message), 60)}")
    result = {key: value for key, value in message.items() if value is not None}
    if "role" not in result:
        result["role"] = result.pop("from")
        if "value" in result:
            result["content"] = result.pop("value")
    role = _ROLES.get(str(result["role"]).strip().lower())
    if role is None:
        raise BrokenRow(f"the role {result['role']!r} is not system, user, assistant or tool")
    if not ({"content", "value"} & message.keys() or result.get("tool_calls")):
        raise BrokenRow(f"a message has no `content`: {excerpt(repr(message), 60)}")
    result["role"], result["content"] = role, _content(result.get("content", ""))
    if role == "function_call":
        calls = decode(result["content"], "function_call")
        calls = [{"type": "function", "function": call} for call in (calls if isinstance(calls, list) else [calls])]
        result = {**turn("assistant", ""), "tool_calls": calls}
    if calls := result.pop("tool_calls", None):
        result["tool_calls"] = [_tool_call(call) for call in as_list(calls, "tool_calls")]
    return result


def as_list(value: Any, name: str) -> list[Any]:
    value = decode(value, name)
    if value is not None and not isinstance(value, list):
        raise BrokenRow(f"`{name}` must be a list")
    return value or []


def as_messages(value: Any, name: str) -> list[Message]:
    return [_message(message) for message in as_list(value, name)]


def as_text(value: Any, name: str) -> Text:
    if isinstance(value, dict):
        return [_message(value)]
    if isinstance(value, list):
        return as_messages(value, name)
    return "" if value is None else _content(value)


def is_blank(answer: Text) -> bool:
    if isinstance(answer, str):
        return not answer.strip()
    extras = ("tool_calls", "reasoning_content", "thinking")
    return not any(message["content"].strip() or any(map(message.get, extras)) for message in answer)
