"""Nothing reads the last layer's output at a prompt's tokens, so its MLP leaves them out."""

from typing import Any

from torch import Tensor, nn

from raykto.workers.model.loading.weights import decoder_layers, dense_mlp
from raykto.workers.model.transforms.base import Forward, Settings, Wrappers


def _forward(layer: Any, forward: Forward, *args: Any, scored_rows: Tensor | None = None, **kwargs: Any) -> Any:
    if scored_rows is None:
        return forward(*args, **kwargs)
    shapes = []

    def gather(mlp: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
        shapes.append(inputs[0].shape)
        return inputs[0].index_select(1, scored_rows)

    def scatter(mlp: nn.Module, inputs: Any, output: Tensor) -> Tensor:
        return output.new_zeros(shapes[0]).index_copy(1, scored_rows, output)

    with layer.mlp.register_forward_pre_hook(gather), layer.mlp.register_forward_hook(scatter):
        return forward(*args, **kwargs)


def scored_rows_only(model: Any, settings: Settings) -> Wrappers:
    """A router's balance loss reads every token. A compiled layer would be compiled once more for this."""
    if settings.path.packed and settings.path.fusion == "cpu kernels":
        yield from ((layer, _forward) for layer in decoder_layers(model)[-1:] if dense_mlp(layer))
