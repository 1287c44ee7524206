"""A chat template: what it writes for a conversation, and where in that text the assistant speaks."""

import json
import os
import re
from typing import Any

from jinja2 import TemplateError

from raykto.workers.errors import BrokenRow, UsageError
from raykto.workers.prepare.messages import turn
from raykto.workers.records import Message, Record

PLAIN_TEMPLATE = (
    "{{ bos_token or '' }}{% for message in messages %}{{ message.role | capitalize }}:\n{{ message.content }}"
    "{{ eos_token if message.role == 'assistant' else '' }}{{ '' if loop.last and message.role == 'assistant' "
    "else '\n' }}{% endfor %}{{ 'Assistant:\n' if add_generation_prompt else '' }}"
)
_MARKERS = re.compile(r"<\|[^|<>\s]+\|>|\[/?INST\]|<(?:start|end)_of_turn>|### \w+:")
_PLACEHOLDER = "\ue000answer\ue000"


def tool_names(tools: list[Any] | None) -> list[str]:
    functions = (tool.get("function", tool) for tool in tools or () if isinstance(tool, dict))
    return [str(function["name"]) for function in functions if isinstance(function, dict) and "name" in function]


def _with_text_arguments(message: Message) -> Message:
    def encode(call: Message) -> Message:
        if "function" in call:
            return {**call, "function": encode(call["function"])}
        given = call.get("arguments", {})
        return {**call, "arguments": given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)}

    return {**message, "tool_calls": list(map(encode, message["tool_calls"]))} if "tool_calls" in message else message


class Template:
    def __init__(self, tokenizer: Any, arguments: dict[str, Any] | None) -> None:
        self._tokenizer, self._arguments = tokenizer, arguments or {}
        self.exists = bool(tokenizer.chat_template)
        added = sorted((token.content for token in tokenizer.added_tokens_decoder.values()), key=len, reverse=True)
        self._added = [text for text in added if text.strip()]
        self.markers = self._find_markers() if self.exists else []

    def _find_markers(self) -> list[str]:
        try:
            frame = self.render([turn("user", "a"), turn("assistant", "b"), turn("user", "c")], Record(), asking=True)
        except BrokenRow:
            return []
        markers = {*(text for text in self._added if text in frame and "think" not in text), *_MARKERS.findall(frame)}
        return list(markers - {"<s>", "</s>"})  # these two are HTML too

    def render(self, turns: list[Message], record: Record, asking: bool, tokenize: bool = False) -> Any:
        if not self.exists:
            raise UsageError(
                "The data holds conversations, and the model has no chat template. Give --chat_template a Jinja "
                "file, or `plain` for 'User:' and 'Assistant:' lines."
            )
        arguments = {"tools": record.tools, **self._arguments, **(record.template_args or {})}
        arguments |= {"tokenize": tokenize, "return_dict": False, "add_generation_prompt": asking}
        try:
            try:
                return self._tokenizer.apply_chat_template(turns, **arguments)
            except TypeError:  # some templates want a call's arguments as text
                return self._tokenizer.apply_chat_template(list(map(_with_text_arguments, turns)), **arguments)
        except (TemplateError, TypeError, ValueError, AttributeError, KeyError) as error:
            raise BrokenRow(f"the chat template refuses it: {error}") from None

    def span(self, turns: list[Message], at: int, record: Record, text: str) -> tuple[int, int]:
        """Where `text`, the whole conversation, holds the assistant turn `at` and the marker that ends it."""
        before, through = self.render(turns[:at], record, True), self.render(turns[: at + 1], record, False)
        if text.startswith(before) and text.startswith(through):
            return len(before), len(through)
        # The template writes a turn differently once others follow. Swap the answer out and see what changes.
        try:
            swapped = self.render([*turns[:at], turn("assistant", _PLACEHOLDER), *turns[at + 1 :]], record, False)
        except BrokenRow:  # a tool's reply needs the call before it
            return len(os.path.commonprefix([text, before])), len(os.path.commonprefix([text, through]))
        head, found, tail = swapped.partition(_PLACEHOLDER)
        if not found:
            raise BrokenRow("the chat template leaves out an assistant turn")
        start = len(os.path.commonprefix([text, head]))
        end = max(start, len(text) - len(os.path.commonprefix([text[::-1], tail[::-1]])))
        rest = text[end:].lstrip()
        closing = next((marker for marker in (*self._added, *self.markers) if rest.startswith(marker)), "")
        return start, len(text) - len(rest) + len(closing)
