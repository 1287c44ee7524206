from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

from raykto.workers.plan import load_sequences
from raykto.workers.training.batches import Batches
from raykto.workers.training.policy import Policy
from raykto.workers.training.step import Step
from tests.support import local, plain, tiny

WINDOWED = {"head_dim": 8, "sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts_per_tok": 2, "router_aux_loss_coef": 0.05}
LINEAR = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 2}
FAMILIES = {
    "llama": ("packed", {}),
    "mistral": ("packed", {"sliding_window": 9}),
    "qwen2": ("packed", {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1}),
    "qwen3": ("packed", {"head_dim": 8}),
    "gemma2": ("packed", WINDOWED | {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0}),
    "gemma3_text": ("packed", WINDOWED),
    "phi3": ("packed", {"resid_pdrop": 0.3}),
    "phi": ("packed", {}),
    "granite": ("packed", {"logits_scaling": 3.0, "attention_multiplier": 0.2, "embedding_multiplier": 2.0}),
    "cohere": ("packed", {"logit_scale": 0.3}),
    "olmo2": ("packed", {}),
    "gpt2": ("packed", {}),
    "gpt_neox": ("packed", {}),
    "mixtral": ("packed", EXPERTS | {"num_local_experts": 4}),
    "qwen3_moe": ("packed", EXPERTS | {"num_experts": 4, "moe_intermediate_size": 16}),
    "gpt_oss": ("packed", EXPERTS | WINDOWED | {"num_local_experts": 4}),
    "qwen3_5_text": ("unshared", LINEAR | {"head_dim": 16, "layer_types": ["linear_attention", "full_attention"]}),
    "lfm2": ("unshared", {"layer_types": ["conv", "full_attention"]}),
    "mamba": ("unshared", {"state_size": 4}),
    "bloom": ("unshared", {}),
    "falcon": ("unshared", {}),
}


def own_model(folder, loader=transformers.AutoModelForCausalLM):
    return loader.from_pretrained(folder, attn_implementation="eager").eval()


def check_first_step(job, own, loader=transformers.AutoModelForCausalLM):
    policy, examples = Policy(job), Batches(len(job.train), job.config)[1]
    logps, router_loss = Step(policy, job, job.train, examples).backward()
    pairs = [load_sequences(job.store, job.train.slots[example]) for example in examples]
    labels = job.train.desirable[examples]
    rows = [(y.prompt, y.completion, other.completion, label) for (y, other), label in zip(pairs, labels, strict=True)]
    weights = job.objective.desirable_weight, job.objective.undesirable_weight
    loss, _ = plain.kto_loss(own, own_model(job.model.name, loader), rows, 0.1, *weights)
    if coefficient := getattr(own.config, "router_aux_loss_coef", 0):
        inputs = [torch.tensor([[*y.prompt, *y.completion[:-1]]]) for y, _ in pairs]
        balance = coefficient * sum(own(ids, output_router_logits=True).aux_loss for ids in inputs) / len(rows)
        assert router_loss == pytest.approx(balance.item(), rel=1e-4)
        loss = loss + balance
    loss.backward()
    expected = [[plain.logp(own, each.prompt, each.completion).item() for each in pair] for pair in pairs]
    np.testing.assert_allclose(logps, expected, atol=3e-4)
    np.testing.assert_allclose(job.train.reference[examples], expected, atol=3e-4)
    plain.assert_same_gradients(policy.logprobs.model, own)
    return policy


@pytest.mark.parametrize("family", FAMILIES)
def test_loss_and_gradients_equal_the_models_own(family, rated_turns, tmp_path):
    path, sizes = FAMILIES[family]
    folder = tiny.save_model(tmp_path / "model", family, **sizes)
    job = local.make_job(tmp_path, model=folder, data=rated_turns, budget=150, checkpointing=len(family) % 2 == 0)
    assert str(check_first_step(job, own_model(folder)).logprobs.path) == path


@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral", "gemma2", "lfm2"])
def test_bf16_keeps_fp32_master_weights_and_stays_near_fp32(family, feedback, tmp_path):
    folder = tiny.save_model(tmp_path / "model", family, **FAMILIES[family][1])
    options = {"model": folder, "data": feedback, "max_steps": 2, "learning_rate": 1e-6}
    jobs = [local.make_job(tmp_path, precision=precision, **options) for precision in ("bf16", "fp32")]
    rounded, exact = map(local.run, jobs)
    assert rounded["started"][0]["path"] == FAMILIES[family][0]
    assert local.curve(rounded, ["loss", "grad_norm"]) == pytest.approx(
        local.curve(exact, ["loss", "grad_norm"]), rel=0.1
    )
    before, after = (load_file(f"{place}/model.safetensors") for place in (folder, jobs[0].output / "model"))
    assert 0 < max((after[name] - before[name]).abs().max() for name in before) < 3e-6


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_experts_multiply_in_bf16_too(family, feedback, tmp_path):
    folder = tiny.save_model(tmp_path / "model", family, **FAMILIES[family][1])
    job = local.make_job(tmp_path, model=folder, data=feedback, precision="bf16", checkpointing=True)
    policy = Policy(job)
    with mock.patch("torch.nn.functional.grouped_mm", wraps=torch.nn.functional.grouped_mm) as product:
        Step(policy, job, job.train, np.arange(8)).backward()
    assert {call.args[1].dtype for call in product.call_args_list} == {torch.bfloat16}
    experts = [each for name, each in policy.trainable() if "experts" in name]
    assert experts and all(each.grad.dtype == torch.float32 and each.grad.any() for each in experts)


def test_longrope_sequences_never_share_a_call(feedback, tmp_path):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "rope_theta": 10000.0}
    folder = tiny.save_model(tmp_path / "model", "phi3", rope_parameters=rope, original_max_position_embeddings=30)
    job = local.make_job(tmp_path, model=folder, data=feedback)
    assert not check_first_step(job, own_model(folder)).logprobs.path.packed


def test_a_vision_language_checkpoint_trains_on_text_and_is_saved_whole(feedback, tmp_path):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Gemma3Config(
        text_config=tiny.SIZES | WINDOWED,
        vision_config=vision | {"image_size": 8, "patch_size": 4},
        mm_tokens_per_image=4,
    )
    folder, loader = tmp_path / "model", transformers.AutoModelForImageTextToText
    transformers.Gemma3ForConditionalGeneration(config).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text("{}")
    job = local.make_job(tmp_path, model=str(folder), data=feedback, max_steps=2, weight_decay=0.1)
    assert check_first_step(job, own_model(folder, loader), loader).logprobs.path.packed
    local.run(job)
    before, after = (own_model(str(place), loader).state_dict() for place in (folder, job.output / "model"))
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert before.keys() == after.keys() and changed and not any("vision" in name for name in changed)
    assert (job.output / "model" / "preprocessor_config.json").exists()
