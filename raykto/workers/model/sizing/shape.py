"""Reads a model's sizes off its skeleton."""

from raykto.workers.config import Lora
from raykto.workers.model.cpu import kernels
from raykto.workers.model.loading.adapters import adapt
from raykto.workers.model.loading.config import first_size, rotary_switch
from raykto.workers.model.loading.spec import ModelSpec, Shape
from raykto.workers.model.loading.weights import decoder_layers, skeleton


def read_shape(spec: ModelSpec, lora: Lora) -> Shape:
    model = skeleton(spec)
    text = model.config.get_text_config()
    parameters = sum(parameter.numel() for parameter in model.parameters())
    layer_sizes = [sum(parameter.numel() for parameter in layer.parameters()) for layer in decoder_layers(model)]
    vocabulary, hidden = model.get_input_embeddings().weight.shape
    hidden = first_size(text, "hidden_size", default=hidden)
    heads = first_size(text, "num_attention_heads", default=1)
    head_width = first_size(text, "head_dim", default=hidden // heads)
    dense = first_size(text, "intermediate_size", "n_inner", "ffn_dim", default=4 * hidden)
    experts = first_size(text, "num_experts_per_tok", default=0)
    adapted = adapt(model, spec, lora, seed=0)
    return Shape(
        architecture=type(model).__name__,
        parameters=parameters,
        layer_parameters=max(layer_sizes, default=parameters),
        embedding_parameters=parameters - sum(layer_sizes),
        lora_parameters=sum(each.numel() for each in model.parameters() if each.requires_grad) if adapted else 0,
        layers=len(layer_sizes) or first_size(text, "num_hidden_layers", default=1),
        hidden=hidden,
        query_width=heads * head_width,
        key_width=first_size(text, "num_key_value_heads", default=heads) * head_width,
        mlp_width=experts * (first_size(text, "moe_intermediate_size", default=dense) + hidden) if experts else dense,
        vocabulary=vocabulary,
        fits_cpu_kernels=bool(layer_sizes) and all(map(kernels.covers, decoder_layers(model))),
        rotary_switch=rotary_switch(model.config),
    )
