"""Scores with vLLM's prompt log-probs."""

import math
import tempfile
from typing import Any

import numpy as np
from packaging.version import Version

from raykto.workers.errors import ReferenceMismatch
from raykto.workers.model.model_config import load_config, sees_images
from raykto.workers.records import Array, Sequence
from raykto.workers.reference.scorer import ScorerSpec

_BYTES_PER_LOGIT = 12  # logits, their fp32 log-softmax, and the comparison that ranks the target


def memory_settings(spec: ScorerSpec) -> dict[str, Any]:
    """vLLM's memory profile leaves out the tokens-by-vocabulary tensors of prompt log-probs: set room aside."""
    per_token = spec.vocabulary * _BYTES_PER_LOGIT
    room = 0.12 * spec.gpu_memory if spec.gpus else 2e9
    tokens = min(max(256, int(room / per_token) // 256 * 256), 16384, 64 * (spec.max_length + 1))
    settings: dict[str, Any] = {"max_num_batched_tokens": tokens, "max_num_seqs": min(256, tokens)}
    if spec.gpus:
        settings["gpu_memory_utilization"] = round(0.92 - tokens * per_token / spec.gpu_memory, 3)
    return settings


def summed(sequence: Sequence, token_ids: list[int], entries: list[Any] | None) -> float:
    """vLLM has returned wrong prompt scores silently, so each result's ids, length and sign are checked."""
    completion = sequence.completion.tolist()
    if token_ids != sequence.prompt.tolist() + completion or entries is None or len(entries) != len(sequence):
        raise ReferenceMismatch("vLLM returned scores for other tokens than it was given.")
    pairs = zip(entries[len(sequence.prompt) :], completion, strict=True)
    logps = [entry[token].logprob if entry and token in entry else math.nan for entry, token in pairs]
    if not all(-math.inf < logp <= 1e-4 for logp in logps):
        raise ReferenceMismatch("vLLM returned a log-prob that is missing, positive or not finite.")
    return math.fsum(logps)


def _merged(spec: ScorerSpec, folder: str) -> str:
    from raykto.workers.model.merging import merged_model

    merged_model(spec.model).save_pretrained(folder)
    return folder


class VllmScorer:
    def __init__(self, spec: ScorerSpec) -> None:
        import vllm

        self._vllm, self._scratch = vllm, tempfile.TemporaryDirectory(prefix="raykto-merged-")
        self._skips_prompt = Version(vllm.__version__) >= Version("0.36")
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
            enable_prefix_caching=False,
            enable_chunked_prefill=True,
            enforce_eager=True,  # CUDA graphs speed up decoding, and this only prefills
            tensor_parallel_size=max(1, spec.gpus),
            **({"distributed_executor_backend": "mp"} if spec.gpus > 1 else {}),
            **memory_settings(spec),
        )

    def _request(self, sequence: Sequence) -> Any:
        start = {"prompt_logprob_start": len(sequence.prompt) - 1} if self._skips_prompt else {}
        return self._vllm.SamplingParams(max_tokens=1, temperature=0, prompt_logprobs=0, detokenize=False, **start)

    def score(self, sequences: list[Sequence]) -> Array:
        prompts = [{"prompt_token_ids": each.prompt.tolist() + each.completion.tolist()} for each in sequences]
        outputs = self._engine.generate(prompts, list(map(self._request, sequences)), use_tqdm=False)
        pairs = zip(sequences, outputs, strict=True)
        return np.array([summed(each, list(output.prompt_token_ids), output.prompt_logprobs) for each, output in pairs])
