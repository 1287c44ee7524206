"""Loads a model with its weights, or as a skeleton without them."""

from typing import Any

import torch
import transformers
from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer

from raykto.workers.errors import UsageError
from raykto.workers.model.loading.config import load_config, sees_images
from raykto.workers.model.loading.spec import ModelSpec


def _model_class(config: Any) -> Any:
    """The causal class of some vision-language models leaves the vision tower out, and would save without it."""
    return transformers.AutoModelForImageTextToText if sees_images(config) else transformers.AutoModelForCausalLM


def skeleton(spec: ModelSpec, dtype: torch.dtype = torch.float32) -> Any:
    config = load_config(spec)
    with torch.device("meta"):
        return _model_class(config).from_config(config, dtype=dtype, trust_remote_code=spec.trust_remote_code)


def load_weights(spec: ModelSpec, dtype: torch.dtype | str, device: torch.device) -> Any:
    """The base model, without `spec`'s adapter."""
    options: dict[str, Any] = {"revision": spec.revision, "trust_remote_code": spec.trust_remote_code}
    options |= {"device_map": {"": device}} if device.type != "cpu" or spec.quantize else {}
    if spec.quantize:
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
        )
    model, report = _model_class(load_config(spec)).from_pretrained(
        spec.name, dtype=dtype, output_loading_info=True, **options
    )
    if missing := sorted(report["missing_keys"]):
        raise UsageError(f"{spec.name} has no weights for {missing[0]} and {len(missing) - 1} more parameters.")
    return model


def language_model(model: Any) -> nn.Module:
    """The part that text passes through before the head."""
    return model.get_decoder() if sees_images(model.config) else model


def decoder_layers(model: Any) -> list[nn.Module]:
    """The repeated blocks: the unit of activation checkpointing and of sharding."""
    names = model._no_split_modules or ()

    def outermost(module: nn.Module) -> list[nn.Module]:
        is_named = any(kind.__name__ in names for kind in type(module).__mro__)  # FSDP derives a class of its own
        if isinstance(module, GradientCheckpointingLayer) or is_named:
            return [module]
        return [layer for child in module.children() for layer in outermost(child)]

    return [layer for child in language_model(model).children() for layer in outermost(child)]


def norms_and_mlps(model: nn.Module) -> list[nn.Module]:
    """Modules that treat each token alone. A mixture of experts is none of them."""
    named = (module for module in model.modules() if type(module).__name__.endswith(("RMSNorm", "MLP")))
    return [module for module in named if not hasattr(module, "experts")]


def dense_mlp(layer: nn.Module) -> bool:
    return getattr(layer, "mlp", None) in norms_and_mlps(layer)


def freeze_unused(model: Any) -> None:
    used = {*language_model(model).parameters(), *model.get_output_embeddings().parameters()}
    for parameter in model.parameters():
        if parameter not in used:
            parameter.requires_grad_(False)


def keep_residual_in_fp32(model: Any) -> None:
    """Make bf16 weights compute as fp32 weights do under autocast, so that scorer and trainer round alike."""
    for parameter in model.parameters():
        if parameter.ndim == 1 and parameter.is_floating_point():
            parameter.data = parameter.data.float()
    model.get_input_embeddings().register_forward_hook(lambda module, inputs, output: output.float())
