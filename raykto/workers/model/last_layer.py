"""Nothing reads the last layer's output at a prompt's tokens, so its MLP leaves them out."""

from functools import partial
from typing import Any

from torch import Tensor, nn

from raykto.workers.model.loading import decoder_layers


def _forward(layer: Any, *args: Any, scored_rows: Tensor | None = None, **kwargs: Any) -> Any:
    if scored_rows is None:
        return type(layer).forward(layer, *args, **kwargs)
    shapes = []

    def gather(mlp: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
        shapes.append(inputs[0].shape)
        return inputs[0].index_select(1, scored_rows)

    def scatter(mlp: nn.Module, inputs: Any, output: Tensor) -> Tensor:
        return output.new_zeros(shapes[0]).index_copy(1, scored_rows, output)

    with layer.mlp.register_forward_pre_hook(gather), layer.mlp.register_forward_hook(scatter):
        return type(layer).forward(layer, *args, **kwargs)


def skip_unscored_rows(model: Any) -> bool:
    """Return whether the model now takes `scored_rows`. A router's balance loss reads every token."""
    for layer in decoder_layers(model)[-1:]:
        if type(mlp := getattr(layer, "mlp", None)).__name__.endswith("MLP") and not hasattr(mlp, "experts"):
            layer.forward = partial(_forward, layer)
            return True
    return False
