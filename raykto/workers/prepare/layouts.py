"""Recognises a source's layout from its first rows, and turns each row into a Record."""

import os
import re
import statistics
from dataclasses import asdict
from typing import Any

from raykto.workers.config import Columns
from raykto.workers.errors import BrokenRow, UsageError, excerpt
from raykto.workers.kinds import Kind, Needs
from raykto.workers.prepare import messages as chat
from raykto.workers.prepare.labels import is_desirable
from raykto.workers.records import IGNORED, Record, Text

Row = dict[str, Any]

_USUAL_NAMES = {
    "completion": ("completion", "output"),
    "label": ("label", "kto_tag"),
    "chosen": ("chosen", "preferred_output"),
    "rejected": ("rejected", "non_preferred_output"),
    "messages": ("messages", "conversations"),
}
_ROLES = (*asdict(Columns()), "instruction", "input", "history", "chat_template_kwargs", *chat.MEDIA_COLUMNS)
_TOKEN_ROLES = ("input_ids", "labels", "completion_mask", "assistant_masks", "attention_mask")
_SHORTEST_IMPLICIT_PROMPT = 10  # characters; two bare answers share fewer than this


def plain_name(column: str) -> str:
    return re.sub(r"[\s_-]+", "_", column.strip().casefold())


def known_names(columns: Columns) -> set[str]:
    """Names that mark a table's header row."""
    usual = (name for names in _USUAL_NAMES.values() for name in names)
    return {*_ROLES, *_TOKEN_ROLES, *usual, *(plain_name(name) for name in asdict(columns).values() if name)}


class Layout:
    """A layout is a place to find the prompt and a place to find the answers."""

    def __init__(self, source: str, sample: list[Row], columns: Columns, needs: Needs, threshold: float | None) -> None:
        self._source, self._needs, self._threshold = source, needs, threshold
        self._found = list(dict.fromkeys(name for row in sample for name in row))
        self._mapped = {role: name for role, name in asdict(columns).items() if name}
        self._columns = {role: name for role in (*_ROLES, *_TOKEN_ROLES) if (name := self._find(role)) is not None}
        self._answers = self._find_answers()
        self._context = self._find_context(sample)

    def __str__(self) -> str:
        answers = ("chosen", "rejected", "reference") if self._needs == "triples" else ("chosen", "rejected")
        roles = (self._context, *(answers if self._answers == "chosen" else (self._answers, "label")))
        shape = {"chosen": "paired", "text": "plain text", "input_ids": "tokenized"}.get(self._answers)
        shape = shape or ("unpaired" if "label" in self._columns else "unlabelled")
        dialects = {"instruction": "Alpaca", "input": "OpenAI", None: "implicit prompt"}
        dialect = dialects.get(self._context) if self._answers in ("chosen", "completion") else None
        if self._context == "messages" and plain_name(self._columns["messages"]) == "conversations":
            dialect = "ShareGPT"
        names = ", ".join(dict.fromkeys(self._columns[role] for role in roles if role in self._columns))
        return f"{shape}{f', {dialect}' if dialect else ''} ({names})"

    def _refuse(self, problem: str, *roles: str) -> UsageError:
        options = " and ".join(f"--columns.{role}" for role in roles)
        found = ", ".join(excerpt(name, 40) for name in self._found[:40])
        return UsageError(f"{self._source}: {problem}. Columns found: {found}. Name the right one with {options}.")

    def _find(self, role: str) -> str | None:
        if role == "group" and role not in self._mapped:
            return None
        taken = {plain_name(name) for other, name in self._mapped.items() if role not in self._mapped and other != role}
        for wanted in (self._mapped[role],) if role in self._mapped else _USUAL_NAMES.get(role, (role,)):
            matches = [name for name in self._found if plain_name(name) == plain_name(wanted)]
            if not matches or (plain_name(wanted) in taken and role != "id"):
                continue
            if wanted not in matches and len(matches) > 1:
                raise self._refuse(f"several columns could be `{wanted}`", role)
            return wanted if wanted in matches else matches[0]
        if role in self._mapped:
            raise self._refuse(f"there is no column `{self._mapped[role]}`", role)
        return None

    def _find_answers(self) -> str:
        has = self._columns.keys()
        if self._needs == "text" and "input_ids" in has and not self._mapped.keys() - {"id", "group"}:
            return "input_ids"
        if self._needs == "text" and "text" in self._mapped:
            return "text"
        paired = {"chosen", "rejected"} <= has
        if self._needs in ("pairs", "triples"):
            wanted = ("chosen", "rejected", *(["reference"] if self._needs == "triples" else []))
            if missing := [role for role in wanted if role not in has]:
                raise self._refuse(f"this objective needs {' and '.join(f'`{role}`' for role in missing)}", *missing)
            return "chosen"
        if paired and {"completion", "label"} <= has and not self._mapped.keys() & {"chosen", "completion", "label"}:
            raise self._refuse("it has both pairs and labelled completions", "chosen or --columns.completion")
        if paired and ("chosen" in self._mapped or not self._mapped.keys() & {"completion", "label"}):
            return "chosen"
        if ("chosen" in has) != ("rejected" in has) and "completion" not in has:
            missing_half = "rejected" if "chosen" in has else "chosen"
            raise self._refuse(f"there is no column `{missing_half}`", missing_half)
        answers = next((role for role in ("completion", "messages") if role in has), None)
        if answers is None and self._needs == "text" and "text" in has and "prompt" not in has:
            return "text"
        if answers is None:
            missing = [role for role in ("prompt", "completion", "label") if role not in has]
            raise self._refuse("its layout is not recognised", *missing[: 3 if self._needs == "labels" else 2])
        if self._needs == "labels" and "label" not in has:
            raise self._refuse("there is no column `label`", "label")
        return answers

    def _find_context(self, sample: list[Row]) -> str | None:
        if self._answers in ("text", "input_ids"):
            return None
        if self._answers == "messages":
            return "messages"
        order = sorted(("prompt", "instruction", "messages"), key=lambda role: role not in self._mapped)
        if context := next((role for role in order if role in self._columns), None):
            return context
        if any(isinstance(row.get(self._columns.get("input", "")), dict) for row in sample):
            return "input"
        if self._answers == "chosen":
            pairs = [(row.get(self._columns["chosen"]), row.get(self._columns["rejected"])) for row in sample]
            texts = [pair for pair in pairs if all(isinstance(side, str) for side in pair)]
            if texts and statistics.median(len(os.path.commonprefix(p)) for p in texts) >= _SHORTEST_IMPLICIT_PROMPT:  # type: ignore[arg-type]
                return None
            if not texts and any(isinstance(chosen, list) and len(chosen) > 1 for chosen, _ in pairs):
                return None
        raise self._refuse("there is no column `prompt`", "prompt")

    def get(self, row: Row, role: str) -> Any:
        return row.get(self._columns[role]) if role in self._columns else None

    def _need(self, row: Row, role: str) -> Any:
        if self._columns[role] not in row:
            raise BrokenRow(f"it has no `{self._columns[role]}`")
        return row[self._columns[role]]

    def group(self, row: Row) -> str | None:
        if "group" not in self._columns:
            return None
        if (value := self._need(row, "group")) in (None, ""):
            raise BrokenRow(f"`{self._columns['group']}` is empty")
        return str(value)

    def record(self, row: Row) -> Record:
        for name in chat.MEDIA_COLUMNS:
            if row.get(self._columns.get(name, name)) not in (None, "", [], "[]"):
                raise chat.refuse_media(f"`{name}`")
        if self._answers == "input_ids":
            return Record(answers=[(self._kind(row), "")], tokens=self._tokens(row))
        if self._answers == "text":
            if not isinstance(text := chat.as_text(self._need(row, "text"), "text"), str):
                raise BrokenRow("`text` holds messages; name it with --columns.messages")
            return Record(answers=[(self._kind(row), text)], transcript=True)
        record = Record(prompt=self._prompt(row), answers=self._read_answers(row))
        if self._answers == "messages":
            _split_last_answer(record, self._kind(row))
        _separate_prompt(record, implicit=self._context is None)
        self._add_settings(record, row)
        return record

    def _kind(self, row: Row) -> Kind:
        if "label" not in self._columns:
            return Kind.UNLABELLED
        return Kind(is_desirable(self._need(row, "label"), self._threshold))

    def _read_answers(self, row: Row) -> list[tuple[int, Text]]:
        kinds = {}
        if self._answers == "completion":
            kinds = {"completion": self._kind(row)}
        elif self._answers == "chosen":
            kinds = {"chosen": Kind.DESIRABLE, "rejected": Kind.UNDESIRABLE}
            if self._needs == "triples":
                kinds["reference"] = Kind.GOLD
        return [(kind, chat.as_text(self._need(row, role), role)) for role, kind in kinds.items()]

    def _prompt(self, row: Row) -> Text:
        if self._context is None:
            return ""
        if (value := self._need(row, self._context)) is None:
            raise BrokenRow(f"`{self._columns[self._context]}` is null")
        if self._context == "prompt":
            return chat.as_text(value, "prompt")
        if self._context == "input":
            return chat.as_messages(value.get("messages") if isinstance(value, dict) else value, "input.messages")
        if self._context == "messages":
            return chat.as_messages(value, self._columns["messages"])
        parts = [chat.as_text(part, "instruction") for part in (value, self.get(row, "input"))]
        history = chat.as_list(self.get(row, "history"), "history")
        if not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
            raise BrokenRow("`history` must be a list of [instruction, output] pairs")
        if not all(isinstance(text, str) for text in (*parts, *(text for pair in history for text in pair))):
            raise BrokenRow("`instruction`, `input` and `history` must hold text")
        question = "\n".join(str(part) for part in parts if part)
        turns = [chat.turn(*side) for pair in history for side in zip(("user", "assistant"), pair, strict=True)]
        return [*turns, chat.turn("user", question)] if turns else question

    def _add_settings(self, record: Record, row: Row) -> None:
        holder = self.get(row, "input") if self._context == "input" else None
        tools = holder.get("tools") if isinstance(holder, dict) else self.get(row, "tools")
        record.tools = chat.as_list(tools, "tools") or None
        record.template_args = chat.decode(self.get(row, "chat_template_kwargs"), "chat_template_kwargs") or None
        if not isinstance(record.template_args, dict | None):
            raise BrokenRow("`chat_template_kwargs` must be an object")
        if system := self.get(row, "system"):
            if not isinstance(system, str):
                raise BrokenRow("`system` must be text")
            if isinstance(record.prompt, str):
                record.system = system
            elif record.prompt[0]["role"] != "system":
                record.prompt = [chat.turn("system", system), *record.prompt]

    def _tokens(self, row: Row) -> tuple[list[int], list[int]]:
        lists = {role: chat.as_list(self._need(row, role), role) for role in _TOKEN_ROLES if role in self._columns}
        ids = lists["input_ids"]
        for role, values in lists.items():
            if len(values) != len(ids) or not all(isinstance(value, int) for value in values):
                raise BrokenRow(f"`{role}` must hold one integer per token")
        labels = lists.get("labels", ids)
        if any(label not in (token, IGNORED) for token, label in zip(ids, labels, strict=True)):
            raise BrokenRow(f"each of `labels` must be its token, unshifted, or {IGNORED}")
        for mask in lists.keys() & {"completion_mask", "assistant_masks"}:
            labels = [label if counts else IGNORED for label, counts in zip(labels, lists[mask], strict=True)]
        real = [at for at, attended in enumerate(lists.get("attention_mask", [1] * len(ids))) if attended]
        return [ids[at] for at in real], [labels[at] for at in real]


def _split_last_answer(record: Record, kind: Kind) -> None:
    turns = chat.as_turns(record.prompt, "user")
    while kind == Kind.UNLABELLED and turns and turns[-1]["role"] != "assistant":
        turns = turns[:-1]  # nothing after the last answer is trained on
    if not turns or turns[-1]["role"] != "assistant":
        raise BrokenRow("the conversation does not end with an assistant turn")
    record.prompt, record.answers, record.transcript = turns[:-1], [(kind, turns[-1:])], True


def _separate_prompt(record: Record, implicit: bool) -> None:
    """Leave the prompt in `prompt` alone, also where the answers repeat it, and all as text or all as messages."""
    kinds, answers = zip(*record.answers, strict=True)
    if all(isinstance(text, str) for text in (record.prompt, *answers)):
        if implicit:
            shared = os.path.commonprefix(answers).removesuffix(" ")
            if not shared:
                raise BrokenRow("`chosen` and `rejected` do not start with the same prompt")
            record.prompt, record.transcript = shared, True
            record.answers = [(kind, answer[len(shared) :]) for kind, answer in record.answers]
        return
    turns = [chat.as_turns(answer, "assistant") for answer in answers]
    prompt = [] if implicit else chat.as_turns(record.prompt, "user")
    if transcripts := [answer for answer in turns if answer and answer[0]["role"] != "assistant"]:
        shared_turns = _shared_turns(transcripts)
        said = {message["content"].strip() for message in shared_turns}
        if any(message["content"].strip() not in said for message in prompt):
            raise BrokenRow("the answers hold whole conversations that do not include the prompt")
        if isinstance(record.prompt, list) and shared_turns[: len(prompt)] == prompt:
            shared_turns = prompt
        prompt = shared_turns
        turns = [answer[len(prompt) :] if answer in transcripts else answer for answer in turns]
    if not prompt:
        raise BrokenRow("there is no turn before the answer")
    if any(answer and answer[0]["role"] != "assistant" for answer in turns):
        raise BrokenRow("an answer must start with an assistant turn, after the turns that all answers share")
    record.prompt, record.answers = prompt, list(zip(kinds, turns, strict=True))


def _shared_turns(transcripts: list[list[dict[str, Any]]]) -> list[dict[str, Any]]:
    shared = 0
    while all(shared < len(turns) - 1 and turns[shared] == transcripts[0][shared] for turns in transcripts):
        shared += 1
    return transcripts[0][:shared]
