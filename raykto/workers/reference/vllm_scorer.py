"""Scores with vLLM's log-probs of given prompt tokens. Shared prefixes come from its prefix cache."""

import os
import tempfile
from typing import Any

import numpy as np
from packaging.version import Version

from raykto.workers.errors import ReferenceMismatch
from raykto.workers.model.loading.config import load_config, sees_images
from raykto.workers.records import IGNORED, Array, Sequence
from raykto.workers.reference.scorer import Scorer, ScorerSpec

BATCH_TOKENS = 16384


def checked(sequence: Sequence, output: Any, logps: Array | None) -> Array:
    """vLLM has returned wrong prompt scores silently, so each result's ids, length and sign are checked."""
    # A cached position is not computed, and its score has come back as whatever the buffer held.
    if output.num_cached_tokens is None or output.num_cached_tokens >= len(sequence.prompt):
        raise ReferenceMismatch("vLLM took a scored token from its prefix cache.")
    if (
        logps is None
        or list(output.prompt_token_ids) != sequence.tokens.tolist()
        or np.shape(logps) != (len(sequence.completion), 1)
    ):
        raise ReferenceMismatch("vLLM returned scores for other tokens than it was given.")
    if not (np.isfinite(logps) & (logps <= 1e-4)).all():
        raise ReferenceMismatch("vLLM returned a log-prob that is positive or not finite.")
    return np.where(sequence.targets != IGNORED, logps[:, 0], 0)


def _picked(sequence: Sequence, output: Any) -> Array:
    """The completion's column of log-probs, from a dictionary for every token."""
    pairs = zip((output.prompt_logprobs or [])[len(sequence.prompt) :], sequence.completion.tolist(), strict=False)
    return np.array([[entry[token].logprob if token in (entry or {}) else np.nan] for entry, token in pairs])


def _merged(spec: ScorerSpec, folder: str) -> str:
    from raykto.workers.model.loading.merging import merged_model

    merged_model(spec.model).save_pretrained(folder)
    return folder


class VllmScorer(Scorer):
    """No memory is set aside for logits: vLLM makes them for 1,024 scored tokens at a time, and no log-softmax."""

    def __init__(self, spec: ScorerSpec) -> None:
        os.environ["VLLM_USE_FLASHINFER_SAMPLER"] = "0"  # nothing is sampled, and it compiles at start-up
        import vllm

        self._vllm = vllm
        self._scratch = tempfile.TemporaryDirectory(prefix="raykto-merged-")
        # From 0.36 the scheduler ends a cache hit at `prompt_logprob_start`. The CPU build for tests is older.
        self._skips_prompt = Version(vllm.__version__) >= Version("0.36")
        self._reads_cache = self._skips_prompt and not spec.unshared
        tokens = min(BATCH_TOKENS, 64 * (spec.max_length + 1))
        self._engine = vllm.LLM(
            model=_merged(spec, self._scratch.name) if spec.model.adapter else spec.model.name,
            revision=None if spec.model.adapter else spec.model.revision,
            trust_remote_code=spec.model.trust_remote_code,
            language_model_only=True,
            skip_tokenizer_init=not sees_images(load_config(spec.model)),  # their processors ask for it at start-up
            dtype="bfloat16" if spec.precision == "bf16" else "float32",
            max_model_len=spec.max_length + 1,  # it always generates one token
            logprobs_mode="raw_logprobs",
            generation_config="vllm",
            enable_prefix_caching=None if self._reads_cache else False,  # None: where the model supports it
            enable_chunked_prefill=True,
            max_num_batched_tokens=tokens,
            max_num_seqs=min(256, tokens),
            enforce_eager=True,  # CUDA graphs speed up decoding, and this only prefills
            tensor_parallel_size=max(1, spec.gpus),
            **({"distributed_executor_backend": "mp"} if spec.gpus > 1 else {}),
        )

    def _request(self, sequence: Sequence) -> Any:
        scoring: dict[str, Any] = {"prompt_logprobs": 0}
        if self._skips_prompt:
            scoring = {
                "prompt_logprob_start": len(sequence.prompt) - 1,
                "prompt_logprob_token_ids": sequence.completion[:, None],
                "skip_reading_prefix_cache": not self._reads_cache,
            }
        return self._vllm.SamplingParams(max_tokens=1, temperature=0, detokenize=False, **scoring)

    def outputs(self, sequences: list[Sequence]) -> list[Any]:
        prompts = [{"prompt_token_ids": sequence.tokens.tolist()} for sequence in sequences]
        return self._engine.generate(prompts, list(map(self._request, sequences)), use_tqdm=False)

    def token_logps(self, sequences: list[Sequence]) -> Array:
        results = []
        for sequence, output in zip(sequences, self.outputs(sequences), strict=True):
            logps = output.prompt_token_id_logprobs if self._skips_prompt else _picked(sequence, output)
            results.append(checked(sequence, output, logps))
        return np.concatenate(results)
