"""Chooses the fastest path that gives a model's own numbers, by comparing them at start-up."""

import logging
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from raykto.workers.model.fusion import Fusion, compiler
from raykto.workers.model.loading import language_model
from raykto.workers.model.logprobs import LogProbs, Path
from raykto.workers.model.model_config import rotary_switch
from raykto.workers.model.packing import Item, pack
from raykto.workers.records import Array, Sequence

log = logging.getLogger(__name__)
NATS_PER_TOKEN = {"fp32": 2e-4, "bf16": 0.15}
_SMALL, _HUGE = 2.0**-10, 2.0**20


def _trial_items(vocabulary: int) -> list[Item]:
    """Two prompts, with three and two branches, of the common tokens near a vocabulary's start."""
    random = np.random.RandomState(0)

    def tokens(count: int) -> Array:
        return random.randint(min(300, vocabulary // 4), min(2000, vocabulary // 2), count).astype(np.int32)

    first, second = tokens(7), tokens(5)
    return list(enumerate(Sequence(prompt, tokens(6)) for prompt in (first, first, second, first, second)))


def _may_pack(model: Any) -> bool:
    """Rule out what a few short sequences could miss: state that leaks only once trained, or only far along."""
    text = model.config.get_text_config()
    attention_only = set(getattr(text, "layer_types", None) or ()) <= {"full_attention", "sliding_attention"}
    convolves = any(isinstance(module, nn.Conv1d) for module in language_model(model).modules())
    return attention_only and not convolves


def _logit_shaping(policy: LogProbs, items: list[Item]) -> tuple[float, float | None]:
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
        policy.score(items[:1], 0)
    small, huge = seen[0].tolist()
    scale = float(np.float32(small / _SMALL))
    return scale, huge if huge < scale * _HUGE / 2 else None


@torch.no_grad()
def _trial(policy: LogProbs, items: list[Item]) -> Array:
    if not policy.path.packed:
        return policy.score(items, 1 << 20)
    first = pack(items[:3], policy.device)
    return policy([first], len(items), pack(items[3:], policy.device, first))[0].cpu().numpy()


def _all_agree(device: torch.device, agrees: bool) -> bool:
    votes = torch.tensor(int(agrees), device=device)
    if torch.distributed.is_initialized():
        torch.distributed.all_reduce(votes, torch.distributed.ReduceOp.MIN)
    return bool(votes)


def _has_compiler(device: torch.device) -> bool:
    """Tried apart from the model: under FSDP, a worker that alone failed inside it would leave the others waiting."""
    try:
        x = torch.ones(8, device=device, requires_grad=True)
        compiler("compiled")(lambda x: x.sin().sum())(x).backward()
    except Exception as failure:  # such as no C compiler, or no Python headers
        log.warning("torch.compile does not work here: %r", failure)
        return False
    return True


def _fusions(policy: LogProbs, compiled: bool | None) -> list[Fusion]:
    wanted = policy.device.type == "cuda" if compiled is None else compiled
    if wanted and _all_agree(policy.device, _has_compiler(policy.device)):
        return ["compiled", "none"]
    return ["by hand", "none"] if policy.precision == "fp32" else ["none"]


def choose_path(policy: LogProbs, max_length: int, unshared: bool = False, compiled: bool | None = None) -> Path:
    model = policy.model
    items = _trial_items(model.get_input_embeddings().weight.shape[0])
    if (switch := rotary_switch(model.config)) is not None and max_length > switch:  # by a call's longest sequence
        unshared, policy.padding = True, 0.0
    policy.use(Path())
    expected = policy.score(items, 0)
    plain_head = type(model.get_output_embeddings()).forward is nn.Linear.forward
    shaping = _logit_shaping(policy, items) if plain_head else (1.0, None)
    paths = [Path(True, True, True), Path(True, False, True), Path(False, False, True), Path(True, True, False)]
    paths = [path for path in paths if (plain_head or not path.blocked_head)]
    paths = [path for path in paths if not path.packed or (not unshared and _may_pack(model))]
    fusions = _fusions(policy, compiled)
    paths = [replace(path, fusion=fusion) for path in paths for fusion in fusions]
    for path in paths:
        policy.use(path, *shaping)
        try:
            error = np.abs(_trial(policy, items) - expected).max() / len(items[0][1].completion)
        except Exception as failure:  # any model may object to an attention or a call that it does not know
            log.info("The %s path fails: %r", path, failure)
            error = np.inf
            getattr(policy, "reset_iter_state", lambda: None)()  # FSDP was left in mid-forward
        if _all_agree(policy.device, bool(error <= NATS_PER_TOKEN[policy.precision])):
            return path
        log.info("The %s path differs from the model's own forward by %.2g nats a token", path, error)
    policy.use(Path())
    return policy.path
