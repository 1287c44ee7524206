"""Text to token ids, encoding a turn that several texts share only once."""

import re
from collections.abc import Iterable
from itertools import pairwise
from typing import Any

import numpy as np

from raykto.workers.records import Array

BATCH = 64  # texts; the tokenizer's own results are large, and are fastest while they stay in the CPU's cache


class Encoder:
    """A special token ends whatever came before it, so text can be cut in front of one and encoded in pieces."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._backend = getattr(tokenizer, "backend_tokenizer", None)
        added = list(tokenizer.added_tokens_decoder.values()) if self._backend else []
        texts = [token.content for token in added]
        walls = [
            token.content
            for token in added
            if token.special
            and not (token.lstrip or token.single_word or token.normalized)
            and token.content[0] in "<["
        ]
        # A wall that can lie inside a longer token is no wall.
        inner = "\0".join(text[1:] for text in texts)
        walls = [wall for wall in walls if wall not in inner] if not tokenizer.split_special_tokens else []
        self._walls = re.compile("|".join(map(re.escape, walls))) if walls else None
        if self._backend:
            self._backend.no_truncation()
            self._backend.no_padding()

    def pieces(self, text: str) -> list[str]:
        """About one for each turn."""
        cuts = sorted({0, *(wall.start() for wall in self._walls.finditer(text))}) if self._walls else [0]
        return [text[start:end] for start, end in pairwise([*cuts, len(text)])]

    def _ids(self, texts: list[str], add_special_tokens: bool) -> Iterable[list[int]]:
        if self._backend and not add_special_tokens:
            return (each.ids for each in self._backend.encode_batch_fast(texts, add_special_tokens=False))
        return self._tokenizer(texts, add_special_tokens=add_special_tokens, verbose=False)["input_ids"]

    def encode(self, texts: set[str], add_special_tokens: bool) -> dict[str, Array]:
        ordered = list(texts)
        batches = (ordered[start : start + BATCH] for start in range(0, len(ordered), BATCH))
        encoded = (ids for batch in batches for ids in self._ids(batch, add_special_tokens))
        return {text: np.array(ids, np.int32) for text, ids in zip(ordered, encoded, strict=True)}
