"""Chooses the fastest path that gives a model's own scores and gradients, by comparing them at start-up."""

import logging
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from raykto.workers.errors import is_out_of_memory
from raykto.workers.model.loading.config import rotary_switch
from raykto.workers.model.loading.weights import decoder_layers, language_model
from raykto.workers.model.logprobs import LogProbs
from raykto.workers.model.packed.packing import Kernel
from raykto.workers.model.path import Fusion, Path
from raykto.workers.model.transforms.compilation import compile_tokenwise
from raykto.workers.model.trial import Trial, trial_items

log = logging.getLogger(__name__)
NATS_PER_TOKEN = {"fp32": 2e-4, "bf16": 0.15}
GRADIENT_ERROR = {"fp32": 5e-3, "bf16": 0.5}
_SMALL, _HUGE = 2.0**-10, 2.0**20


def _may_pack(model: Any) -> bool:
    """Rule out what a few short sequences could miss: state that leaks only once trained, or only far along."""
    text = model.config.get_text_config()
    attention_only = set(getattr(text, "layer_types", None) or ()) <= {"full_attention", "sliding_attention"}
    convolves = any(isinstance(module, nn.Conv1d) for module in language_model(model).modules())
    return attention_only and not convolves


def _logit_shaping(policy: LogProbs) -> tuple[float, float | None]:
    """The scale and cap that the model puts on its logits, read off its answer to two known ones."""
    seen: list[Tensor] = []

    def substitute(module: nn.Module, inputs: Any, output: Tensor) -> Tensor:
        known = torch.full_like(output, _SMALL, dtype=torch.float32)
        known[..., 1] = _HUGE
        return known

    with (
        policy.model.get_output_embeddings().register_forward_hook(substitute),
        policy.model.register_forward_hook(lambda module, inputs, output: seen.append(output.logits[0, 0, :2])),
    ):
        policy.score([trial_items(policy)[0][1]], 0)
    small, huge = seen[0].tolist()
    scale = float(np.float32(small / _SMALL))
    return scale, huge if huge < scale * _HUGE / 2 else None


def _all_agree(device: torch.device, agrees: bool) -> bool:
    votes = torch.tensor(int(agrees), device=device)
    if torch.distributed.is_initialized():
        torch.distributed.all_reduce(votes, torch.distributed.ReduceOp.MIN)
    return bool(votes)


def _described(failure: Exception) -> str:
    """Running out of memory says nothing of a path. Going on with a slower one would hide it for the whole run."""
    description = f"{type(failure).__name__}: {failure}"
    if is_out_of_memory(description):
        raise failure
    return description


def _compiler_fault(device: torch.device) -> str | None:
    """Tried apart from the model: under FSDP, a worker that alone failed inside it would leave the others waiting."""
    fault = None
    try:
        x = torch.ones(8, device=device, requires_grad=True)
        compile_tokenwise(lambda x: x.sin().sum())(x).backward()
    except Exception as failure:
        fault = _described(failure)
    if _all_agree(device, fault is None):
        return None
    return f"torch.compile needs a C compiler and Python's headers, and steps are much slower without it: {fault}"


def _candidates(policy: LogProbs, packs: bool, plain_head: bool, flex: bool, compiles: bool) -> Iterator[Path]:
    """Fastest first."""
    kernels: list[Kernel | None] = ["flex"] if flex else []
    kernels += ["blockwise"] if packs else []
    fusions: list[Fusion] = ["cpu kernels"] if policy.device.type == "cpu" and policy.precision == "fp32" else []
    if compiles:
        fusions = ["compiled layers", "compiled modules"] if decoder_layers(policy.model) else ["compiled modules"]
    for blocked_head in (True, False) if plain_head else (False,):
        for kernel in (*kernels, None):
            for fusion in (*fusions, "none"):
                if kernel or (blocked_head and fusion != "compiled layers"):
                    yield Path(kernel, blocked_head, fusion)


def _objection(policy: LogProbs, expected: Trial) -> str | None:
    try:
        found = Trial.run(policy)
    except Exception as failure:  # any model may object to an attention or a call that it does not know
        description = _described(failure)
        getattr(policy, "reset_iter_state", lambda: None)()  # FSDP was left in mid-pass
        return f"fails with {description}"
    if not (error := found.score_error(expected)) <= NATS_PER_TOKEN[policy.precision]:
        return f"differs from the model's own forward by {error:.2g} nats a token"
    if not (error := found.gradient_error(expected)) <= GRADIENT_ERROR[policy.precision]:
        return f"differs from the model's own gradients by {error:.1%}"
    return None


def choose_path(policy: LogProbs, max_length: int, unshared: bool = False, compiled: bool | None = None) -> list[str]:
    """Leave `policy` on the path. Return why each faster one was passed over."""
    model = policy.model
    switch = rotary_switch(model.config)
    if switch is not None and max_length > switch:  # it takes its frequencies by a call's longest sequence
        unshared, policy.padding = True, 0.0
    policy.use(Path())
    expected = Trial.run(policy)
    plain_head = type(model.get_output_embeddings()).forward is nn.Linear.forward
    shaping = _logit_shaping(policy) if plain_head else (1.0, None)
    packs, on_gpu = not unshared and _may_pack(model), policy.device.type == "cuda"
    flex, compiles = on_gpu and packs, on_gpu if compiled is None else compiled
    objections: list[str] = []
    if (flex or compiles) and (fault := _compiler_fault(policy.device)):
        objections.append(fault)
        flex = compiles = False
    for path in _candidates(policy, packs, plain_head, flex, compiles):
        policy.use(path, *shaping)
        objection = _objection(policy, expected)
        if _all_agree(policy.device, objection is None):
            return objections
        objections.append(f"The {path} path {objection or 'does not suit another worker'}")
        log.info(objections[-1])
    policy.use(Path())
    return objections
