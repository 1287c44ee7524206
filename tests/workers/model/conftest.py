import pytest
import torch
from torch.nn.attention import flex_attention

from raykto.workers.model.packed import flex


@pytest.fixture
def graphs(monkeypatch):
    """The graphs that torch.compile makes. They are traced forward and backward as for a GPU, then interpreted."""
    made, compile = [], torch.compile

    def backend(graph, inputs, **options):
        made.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    flex._compiled.cache_clear()
    monkeypatch.setattr(
        torch, "compile", lambda function, **options: compile(function, **{"backend": backend} | options)
    )
    # Only FlexAttention's generated CPU kernel lacks a backward pass. Its interpreted form has one.
    monkeypatch.setattr(flex_attention, "_validate_device", lambda *tensors: None)
    yield made
    flex._compiled.cache_clear()
