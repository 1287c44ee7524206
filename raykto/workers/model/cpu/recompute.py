"""Keeps the recipe of a cheap activation for backward, in place of the activation."""

from collections.abc import Callable
from functools import cache
from typing import Any

from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks


def with_recipe(tensor: Tensor, recipe: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """Say that `recipe(*inputs)` gives `tensor` again. It saves memory where backward keeps the inputs anyway."""
    if tensor.requires_grad:
        detached = [each.detach() for each in inputs]
        tensor.recipes = {tensor._version: cache(lambda: recipe(*detached))}  # type: ignore[attr-defined]
    return tensor


def _pack(tensor: Tensor) -> Any:
    recipes = getattr(tensor if tensor._base is None else tensor._base, "recipes", {})
    if recipe := recipes.get(tensor._version):  # a change in place outdates it
        return recipe, tensor.shape, tensor.stride(), tensor.storage_offset()
    return tensor.detach()


def _unpack(packed: Any) -> Tensor:
    return packed if isinstance(packed, Tensor) else packed[0]().as_strided(*packed[1:])


def keeping_recipes() -> saved_tensors_hooks:
    """Inside a checkpointed layer, checkpointing's own hooks take the place of these."""
    return saved_tensors_hooks(_pack, _unpack)
