"""LoRA adapters, through peft. It is imported only where an adapter is used."""

from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from raykto.workers.config import Lora
from raykto.workers.errors import UsageError
from raykto.workers.model.loading.spec import ModelSpec
from raykto.workers.model.loading.weights import decoder_layers

_ROUTERS = ("gate", "router", "shared_expert_gate")


def _default_targets(model: Any) -> list[str]:
    inside = {module for layer in decoder_layers(model) for module in layer.modules()}
    linear = [
        name for name, module in model.named_modules() if module in inside and isinstance(module, nn.Linear | Conv1D)
    ]
    # A Mamba mixer hands these weights straight to its kernel, where an adapter would be skipped.
    unreachable = ("mixer.out_proj", "mamba.out_proj", "dt_proj", "x_proj")
    targets = [name for name in linear if name.rpartition(".")[2] not in _ROUTERS and not name.endswith(unreachable)]
    endings = {name.rpartition(".")[2] for name in targets}
    exact = all(name in targets for name, _ in model.named_modules() if name.rpartition(".")[2] in endings)
    return sorted(endings) if exact else targets


def new_adapter(model: Any, spec: ModelSpec, lora: Lora, seed: int) -> Any:
    import peft

    assert lora.rank
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    for name, module in model.named_modules():
        if module in ends and any(f".{name}".endswith(f".{target}") for target in lora.targets):
            raise UsageError(
                f"--lora.targets names {name}. Adapters on the embeddings or the LM head are not supported."
            )
    config = peft.LoraConfig(
        r=lora.rank,
        lora_alpha=lora.alpha or 2 * lora.rank,
        target_modules=list(lora.targets) or _default_targets(model),
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
        task_type="CAUSAL_LM",
    )
    torch.manual_seed(seed)
    try:
        return peft.get_peft_model(model, config, revision=spec.revision)
    except ValueError as error:
        raise UsageError(f"--lora.targets: {str(error).splitlines()[0]}") from None


def trained_adapter(model: Any, spec: ModelSpec, trainable: bool) -> Any:
    import peft

    assert spec.adapter
    if model.device.type != "meta":
        return peft.PeftModel.from_pretrained(
            model, spec.adapter, is_trainable=trainable, revision=spec.adapter_revision
        )
    config = peft.PeftConfig.from_pretrained(spec.adapter, revision=spec.adapter_revision)
    config.inference_mode = not trainable
    return peft.get_peft_model(model, config)


def adapt(model: Any, spec: ModelSpec, lora: Lora, seed: int) -> Any:
    """Put the adapter to train into `model`, and return peft's handle on it; None for full training."""
    if spec.adapter:
        return trained_adapter(model, spec, trainable=True)
    return new_adapter(model, spec, lora, seed) if lora.rank else None
