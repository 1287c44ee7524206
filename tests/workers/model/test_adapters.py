import peft
import pytest
import torch
import transformers

from raykto.workers.errors import UsageError
from raykto.workers.plan import load_sequences
from raykto.workers.training.policy import Policy
from tests.support import local, plain, tiny


def scores(model, job):
    sequences = load_sequences(job.store, job.train.slots[:4, 0])
    with torch.no_grad():
        return [plain.logp(model, each.prompt, each.completion).item() for each in sequences]


def saved(job):
    return transformers.AutoModelForCausalLM.from_pretrained((job.output / "model").path)


@pytest.fixture(scope="module")
def trained(model, feedback, tmp_path_factory):
    job = local.make_job(
        tmp_path_factory.mktemp("lora"), model=model, data=feedback, lora={"rank": 4}, learning_rate=1e-2
    )
    local.run(job)
    return job


def test_the_adapter_loads_and_merges_to_the_same_model(trained, model, feedback, tmp_path):
    merged = local.make_job(tmp_path, model=model, data=feedback, lora={"rank": 4, "merge": True}, learning_rate=1e-2)
    local.run(merged)
    assert (trained.output / "model/adapter_config.json").exists() and (merged.output / "model/config.json").exists()
    assert scores(saved(merged), merged) == pytest.approx(scores(saved(trained), trained), abs=1e-3)
    assert scores(saved(trained), trained) != pytest.approx(trained.train.reference[:4, 0], abs=0.1)


def test_a_trained_adapter_is_its_own_reference(trained, feedback, tmp_path):
    job = local.make_job(tmp_path, model=(trained.output / "model").path, data=feedback, eval_data=feedback)
    assert job.train.reference[:4, 0] == pytest.approx(scores(saved(trained), job), abs=1e-3)
    events = local.run(job)
    assert events["step"][0]["rewards/desirable"] == pytest.approx(0, abs=1e-4)
    assert scores(saved(job), job) != pytest.approx(scores(saved(trained), job), abs=0.01)


def test_an_adapter_on_the_head_is_refused_or_trains_correctly(model, feedback, tmp_path):
    with pytest.raises(UsageError, match="LM head"):
        Policy(local.make_job(tmp_path, model=model, data=feedback, lora={"rank": 2, "targets": ["lm_head"]}))
    config = peft.LoraConfig(r=2, target_modules=["lm_head", "q_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    own = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(model), config)
    own.save_pretrained(tmp_path / "adapter")
    job = local.make_job(tmp_path, model=str(tmp_path / "adapter"), data=feedback)
    assert job.train.reference[:4, 0] == pytest.approx(scores(own, job), abs=1e-3)
    assert local.run(job)["started"][0]["path"] == "packed, the model's own head"
    after = peft.utils.load_peft_weights((job.output / "model").path)
    name = "base_model.model.lm_head.lora_B.weight"
    assert not torch.equal(after[name], peft.get_peft_model_state_dict(own)[name])


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_qlora_is_scored_with_the_quantized_weights(feedback, tmp_path, precision):
    model = tiny.save_model(tmp_path / "model", hidden_size=64, intermediate_size=128)
    options = {"model": model, "data": feedback, "precision": precision, "eval_data": feedback, "learning_rate": 1e-2}
    job = local.make_job(tmp_path, lora={"rank": 4, "quantize": True, "merge": True}, **options)
    assert abs(job.train.reference - local.make_job(tmp_path, **options).train.reference).max() > 0.5
    events = local.run(job)
    assert events["step"][0]["rewards/desirable"] == pytest.approx(0, abs=1e-4 if precision == "fp32" else 0.02)
    assert events["evaluation"][-1]["eval/loss"] < 0.47
    rewards = 0.1 * (scores(saved(job), job) - job.train.reference[:4, 0])
    assert rewards == pytest.approx(events["finished"][0]["rewards"][:4], abs=1e-3 if precision == "fp32" else 0.1)


@pytest.mark.parametrize(
    ("family", "sizes"),
    [("gpt2", {}), ("mixtral", {"num_local_experts": 4}), ("lfm2", {"layer_types": ["conv", "full_attention"]})],
)
def test_default_targets_suit_other_families(family, sizes, feedback, tmp_path):
    job = local.make_job(
        tmp_path,
        model=tiny.save_model(tmp_path / "m", family, **sizes),
        data=feedback,
        lora={"rank": 2},
        learning_rate=1e-2,
        eval_data=feedback,
    )
    rewards = local.run(job)["finished"][0]["rewards"][:4]
    assert any(rewards) and 0.1 * (scores(saved(job), job) - job.train.reference[:4, 0]) == pytest.approx(
        rewards, abs=1e-3
    )


def test_a_separate_reference_needs_the_same_tokenizer(model, feedback, tmp_path):
    other = tiny.save_model(tmp_path / "other", seed=1)
    job = local.make_job(tmp_path, model=model, data=feedback, reference={"model": other})
    assert abs(local.run(job)["step"][0]["rewards/desirable"]) > 0.01
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["more"])
    tokenizer.save_pretrained(other)
    with pytest.raises(UsageError, match="tokenizer .* differs"):
        local.prepare(tmp_path, model=model, data=feedback, reference={"model": other})
