"""A model's config, and whether it is a causal language model's. Reading it imports no model code."""

from typing import Any

from raykto.workers.errors import UsageError
from raykto.workers.model.loading.spec import ModelSpec


def load_config(spec: ModelSpec) -> Any:
    from transformers import AutoConfig
    from transformers.models.auto import modeling_auto as families

    try:
        config = AutoConfig.from_pretrained(spec.name, revision=spec.revision, trust_remote_code=spec.trust_remote_code)
    except (OSError, ValueError) as error:
        if "trust_remote_code" in str(error):
            raise UsageError(f"{spec.name} needs its own code. Read it, then give --trust_remote_code.") from None
        raise UsageError(f"Cannot read the config of {spec.name}: {str(error).splitlines()[0]}") from None
    if config.is_encoder_decoder:
        raise UsageError(f"{spec.name} is an encoder-decoder model. raykto trains causal language models only.")
    known = config.model_type in families.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES or sees_images(config)
    encoder = config.model_type in families.MODEL_FOR_MASKED_LM_MAPPING_NAMES and not getattr(
        config, "is_decoder", False
    )
    if encoder or not (known or "AutoModelForCausalLM" in getattr(config, "auto_map", {})):
        raise UsageError(f"{spec.name} ({config.model_type}) is not a causal language model.")
    return config


def sees_images(config: Any) -> bool:
    from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

    return hasattr(config, "vision_config") and config.model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES


def first_size(config: Any, *names: str, default: int) -> int:
    """Families name the same size differently, and some give one per layer."""
    value = next((value for name in names if (value := getattr(config, name, None))), default)
    return int(max(value) if isinstance(value, list | tuple) else value)


def context_length(config: Any) -> int | None:
    length = first_size(config.get_text_config(), "max_position_embeddings", "max_seq_len", "seq_length", default=0)
    return length if length > 0 else None


def rotary_switch(config: Any) -> int | None:
    """The length beyond which LongRoPE takes other frequencies."""
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    return rope.get("original_max_position_embeddings", 0) if rope.get("rope_type") == "longrope" else None
