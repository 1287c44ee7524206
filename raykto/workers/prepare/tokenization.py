"""Records to token ids: one row per answer, split where the prompt ends."""

import json
import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from raykto.workers.errors import BrokenRow
from raykto.workers.kinds import Kind, LossOn
from raykto.workers.prepare.encoder import Encoder
from raykto.workers.prepare.messages import as_turns, is_blank, turn
from raykto.workers.prepare.template import Template, tool_names
from raykto.workers.records import (
    IGNORED,
    TOKENIZED,
    Array,
    Form,
    Message,
    Record,
    Reject,
    Sequence,
    shared_length,
    token_column,
)

EMPTY = np.empty(0, np.int32)
_SPEAKERS = re.compile(r"\s*(Human|User|System):.*\n(Assistant|AI):\s*$", re.DOTALL)


@dataclass(frozen=True)
class TokenizerSpec:
    name: str
    revision: str | None = None
    trust_remote_code: bool = False
    chat_template: str | None = None
    template_args: dict[str, Any] | None = None
    plain_text: str = "auto"
    loss_on: LossOn = "auto"
    vocabulary: int = 2**31 - 1

    def load(self) -> Any:
        from transformers import AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained(
            self.name, revision=self.revision, trust_remote_code=self.trust_remote_code
        )
        if self.chat_template:
            tokenizer.chat_template = self.chat_template
        return tokenizer


@dataclass(frozen=True)
class Answer:
    sequence: Sequence
    form: Form
    boundary_moved: bool
    tools_unused: bool


@dataclass(frozen=True)
class _Rendered:
    """The prompt alone, then the prompt with each answer: in pieces to encode, or as ids already."""

    form: Form
    texts: list[list[str]] | None = None
    ids: list[Array] | None = None
    add_special_tokens: bool = False
    tools_unused: bool = False


def from_labels(ids: Array, labels: Array) -> Sequence:
    """The prompt is all before the first trained token. A first token has no context, so it is never trained."""
    trained = np.flatnonzero(labels[1:] != IGNORED) + 1
    if not len(trained):
        return Sequence(ids, EMPTY)
    start = trained[0]
    return Sequence(ids[:start], ids[start:], labels[start:] if len(trained) < len(ids) - start else None)


def context_turns(record: Record) -> list[Message]:
    return ([turn("system", record.system)] if record.system else []) + as_turns(record.prompt, "user")


class Tokenizer:
    def __init__(self, spec: TokenizerSpec) -> None:
        self.spec, self.backend = spec, spec.load()
        self._encoder, self._template = Encoder(self.backend), Template(self.backend, spec.template_args)

    def tokenize(self, records: list[Record]) -> list[list[Answer] | BrokenRow]:
        rendered: list[_Rendered | BrokenRow] = []
        for record in records:
            try:
                rendered.append(self._render(record))
            except BrokenRow as error:
                rendered.append(error)
        encoded = self._encode([item for item in rendered if isinstance(item, _Rendered)])
        results: list[list[Answer] | BrokenRow] = []
        for record, item in zip(records, rendered, strict=True):
            try:
                results.append(item if isinstance(item, BrokenRow) else self._answers(record, item, next(encoded)))
            except BrokenRow as error:
                results.append(error)
        return results

    def prompt_ids(self, prompt: str) -> Array:
        return next(self._encode([self._render(Record(prompt))]))[0]

    def form(self, record: Record) -> Form:
        if record.tokens is not None:
            return Form.TOKENS
        if not isinstance(record.prompt, str):
            return Form.MESSAGES
        if record.transcript or self.spec.plain_text == "raw":
            return Form.RAW
        if self.spec.plain_text == "chat":
            return Form.WRAPPED
        formatted = any(marker in record.prompt for marker in self._template.markers) or _SPEAKERS.match(record.prompt)
        return Form.RAW if formatted or self._has_bos(record.prompt) or not self._template.exists else Form.WRAPPED

    def _has_bos(self, text: str) -> bool:
        return bool(self.backend.bos_token and text.startswith(self.backend.bos_token))

    def _render(self, record: Record) -> _Rendered:
        form = self.form(record)
        if form == Form.TOKENS:
            return _Rendered(form, ids=[])
        if form == Form.RAW:
            return self._render_raw(record)
        context = context_turns(record)
        answers = [as_turns(text, "assistant") for _, text in record.answers]
        chats = [(context, True), *((context + answer, False) for answer in answers)]
        texts = [self._template.render(turns, record, asking) for turns, asking in chats]
        for answer, text in zip(answers, texts[1:], strict=True):
            names = (name for message in answer for name in tool_names(message.get("tool_calls")))
            if any(text.count(name) <= texts[0].count(name) for name in names):
                raise BrokenRow("the chat template leaves out its tool call; give one that has tools: --chat_template")
        unused = any(name not in texts[0] for name in tool_names(record.tools))
        if getattr(self.backend, "sanitize_control_tokens", False):  # only the tokenizer knows which text is the user's
            ids = [np.array(self._template.render(turns, record, asking, True), np.int32) for turns, asking in chats]
            return _Rendered(form, ids=ids, tools_unused=unused)
        return _Rendered(form, list(map(self._encoder.pieces, texts)), tools_unused=unused)

    def _render_raw(self, record: Record) -> _Rendered:
        prompt = f"{record.system}\n\n{record.prompt}" if record.system else str(record.prompt)
        eos = self.backend.eos_token or ""
        wholes = [f"{prompt}{text}{'' if str(text).rstrip().endswith(eos) else eos}" for _, text in record.answers]
        texts = [[text] for text in (prompt, *wholes)]
        return _Rendered(Form.RAW, texts, None, not self._has_bos(texts[-1][0]), bool(record.tools))

    def _encode(self, batch: list[_Rendered]) -> Any:
        """Yield each item's ids, having encoded every distinct piece of the batch once."""
        pieces: dict[bool, set[str]] = {False: set(), True: set()}
        for item in batch:
            pieces[item.add_special_tokens].update(piece for text in item.texts or () for piece in text)
        encoded = {special: self._encoder.encode(texts, special) for special, texts in pieces.items()}
        for item in batch:
            known = encoded[item.add_special_tokens]
            yield item.ids or [np.concatenate([known[piece] for piece in text]) for text in item.texts or ()]

    def _answers(self, record: Record, item: _Rendered, ids: list[Array]) -> list[Answer]:
        if record.tokens is not None:
            if not all(0 <= token < self.spec.vocabulary for token in record.tokens[0]):
                raise BrokenRow(f"it has token ids outside the model's vocabulary of {self.spec.vocabulary}")
            return [Answer(from_labels(*(np.array(part, np.int32) for part in record.tokens)), item.form, False, False)]
        (prompt, *wholes), answers, eos = ids, [], self.backend.eos_token_id
        for (_, text), whole in zip(record.answers, wholes, strict=True):
            if item.add_special_tokens and len(whole) > 1 and whole[-1] == whole[-2] == eos:
                whole, prompt = whole[:-1], ids[0][:-1]  # the tokenizer appends an EOS of its own
            boundary = shared_length(prompt, whole)
            start = max(boundary, 1)
            sequence = Sequence(whole[:start], EMPTY if is_blank(text) else whole[start:])
            if len(sequence.completion) and item.form != Form.RAW and self._trains_every_turn(record):
                sequence = self._with_earlier_turns(record, as_turns(text, "assistant"), whole, start)
            answers.append(Answer(sequence, item.form, boundary < len(prompt), item.tools_unused))
        return answers

    def _trains_every_turn(self, record: Record) -> bool:
        if self.spec.loss_on == "auto":
            return record.transcript and record.answers[0][0] == Kind.UNLABELLED
        return self.spec.loss_on == "assistant_turns"

    def _with_earlier_turns(self, record: Record, answer: list[Message], whole: Array, start: int) -> Sequence:
        context = context_turns(record)
        text = self._template.render(context + answer, record, asking=False)
        earlier = [at for at in range(1, len(context)) if context[at]["role"] == "assistant"]
        spans = [self._template.span(context + answer, at, record, text) for at in earlier]
        prefixes = self._encoder.encode({text[:edge] for span in spans for edge in span}, False)
        labels = np.where(np.arange(len(whole)) < start, IGNORED, whole)
        for span in spans:
            first, last = (shared_length(prefixes[text[:edge]], whole) for edge in span)
            labels[first:last] = whole[first:last]
        return from_labels(whole, labels)


def read_records(shard: pa.Table) -> list[Record]:
    return [Record(**json.loads(text)) for text in shard["record"].to_pylist()]


def sequence_columns(sequences: list[Sequence]) -> dict[str, pa.Array]:
    return {
        "prompt_ids": token_column([sequence.prompt for sequence in sequences]),
        "completion_ids": token_column([sequence.completion for sequence in sequences]),
        "labels": token_column([sequence.labels for sequence in sequences]),
    }


def tokenize_shard(shard: pa.Table, tokenizer: Tokenizer) -> tuple[pa.Table, list[Reject]]:
    """Turn a RECORDS shard into a TOKENIZED one, and list the records that the tokenizer refused."""
    records, origins = read_records(shard), shard.drop_columns("record")
    positions, kinds, answers, broken = [], [], [], []
    for at, (record, result) in enumerate(zip(records, tokenizer.tokenize(records), strict=True)):
        if isinstance(result, BrokenRow):
            origin = origins.drop_columns("group").slice(at, 1).to_pylist()[0]
            broken.append(Reject(line=origin["line"], id=origin["id"], reason=str(result), row=vars(record)))
            continue
        positions += [at] * len(result)
        kinds += [kind for kind, _ in record.answers]
        answers += result
    taken = origins.take(pa.array(positions, pa.int32()))
    columns = {name: taken[name] for name in taken.column_names} | {"record": positions, "kind": kinds}
    columns |= {
        note: [getattr(answer, note) for answer in answers] for note in ("form", "boundary_moved", "tools_unused")
    }
    return pa.table(columns | sequence_columns([answer.sequence for answer in answers]), schema=TOKENIZED), broken
