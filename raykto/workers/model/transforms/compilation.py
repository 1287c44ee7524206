"""torch.compile, with the token count as a variable: no batch shape compiles anything again."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from transformers.utils import output_capturing

from raykto.workers.model.devices import compile_whole, varying
from raykto.workers.model.loading.weights import decoder_layers, language_model, norms_and_mlps
from raykto.workers.model.packed.attention import Layout
from raykto.workers.model.transforms.base import Forward, Settings, Wrappers


def compile_tokenwise(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, dynamic=True)


def _call(forward: Forward, *args: Any, **kwargs: Any) -> Any:
    return forward(*args, **kwargs)


@contextmanager
def _traceable_router_hooks() -> Iterator[None]:
    """transformers' hooks read a context variable, which no graph can, unless told that the whole model is compiled."""
    collector, of_this_layer = output_capturing._active_collector, list[Tensor]()
    collector.compiling, collector.global_var = True, {"router_logits": of_this_layer}
    try:
        yield
    finally:
        collector.compiling, collector.global_var = False, None
    (collector.get() or {}).get("router_logits", []).extend(of_this_layer)


def _layer(compiled: Forward, layer: nn.Module, forward: Forward, *args: Any, **kwargs: Any) -> Any:
    whole: Layout | None = kwargs.get("tree_layout")
    if whole is None:  # sampling
        return forward(*args, **kwargs)
    tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
    for tensor in tensors:
        if tensor.shape[:2] == tensors[0].shape[:2]:  # [1, tokens], as the hidden states
            varying(tensor, 1)
    # The graph sees this layer's share of the past alone, or each layer would need a graph of its own.
    past = None if whole.past is None else [tuple(varying(each, 2) for each in whole.past.pop(0))]
    own = Layout(whole.masks, whole.keep, past, kept=[])
    with _traceable_router_hooks():
        result = compiled(forward, *args, **kwargs | {"tree_layout": own})
    whole.kept += own.kept
    return result


def layers(model: Any, settings: Settings) -> Wrappers:
    """Each decoder layer is one graph, attention included, and like layers share it."""
    if settings.path.fusion == "compiled layers":
        wrapper = partial(_layer, compile_whole(_call))
        yield from ((layer, wrapper) for layer in decoder_layers(model))


def _module(compiled: Forward, module: nn.Module, forward: Forward, *args: Any, **kwargs: Any) -> Any:
    return compiled(*args, **kwargs)


def modules(model: Any, settings: Settings) -> Wrappers:
    """For a layer that cannot be one graph, such as one that loops over its experts or over chunks of a sequence."""
    if settings.path.fusion == "compiled modules":
        for module in norms_and_mlps(language_model(model)):
            yield module, partial(_module, compile_tokenwise(module.forward))
