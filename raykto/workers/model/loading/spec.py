"""A model, described without its weights."""

from dataclasses import dataclass
from typing import Literal

Precision = Literal["fp32", "bf16"]


@dataclass(frozen=True)
class ModelSpec:
    name: str  # Hub id or folder of the base model
    revision: str | None = None
    adapter: str | None = None  # a trained adapter on top of it
    adapter_revision: str | None = None
    quantize: bool = False
    trust_remote_code: bool = False


@dataclass(frozen=True)
class Shape:
    """The sizes that decide memory and the scoring engine."""

    architecture: str
    parameters: int
    layer_parameters: int  # of the largest layer
    embedding_parameters: int
    lora_parameters: int  # trainable ones; 0 for full training
    layers: int
    hidden: int
    query_width: int
    key_width: int
    mlp_width: int  # summed over the experts that one token visits
    vocabulary: int
    rotary_switch: int | None = None
    fits_cpu_kernels: bool = False  # the hand-written norms and MLPs
