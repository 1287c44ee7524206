"""Text to token ids, encoding what a prompt and its answers share only once."""

import os
import re
from typing import Any

import numpy as np

from raykto.workers.records import Array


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

    def pieces(self, texts: list[str]) -> list[list[str]]:
        """Cut texts into their shared head and their own tails."""
        shortest = min(texts, key=len)
        shared = shortest if all(text.startswith(shortest) for text in texts) else os.path.commonprefix(texts)
        cut = max((wall.start() for wall in self._walls.finditer(shared)), default=0) if self._walls else 0
        return [[shared[:cut], text[cut:]] if cut else [text] for text in texts]

    def encode(self, texts: set[str], add_special_tokens: bool) -> dict[str, Array]:
        ordered = list(texts)
        if not ordered:
            return {}
        if self._backend and not add_special_tokens:
            encodings = self._backend.encode_batch_fast(ordered, add_special_tokens=False)
            encoded = (encoding.ids for encoding in encodings)
        else:
            encoded = self._tokenizer(ordered, add_special_tokens=add_special_tokens, verbose=False)["input_ids"]
        return {text: np.array(ids, np.int32) for text, ids in zip(ordered, encoded, strict=True)}
