from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from raykto.orchestrator.resources import Device, Nodes, Resources
from raykto.orchestrator.stages.mailbox import Mailbox
from raykto.orchestrator.stages.reference import Reference
from raykto.workers import config
from raykto.workers.config import Config
from raykto.workers.errors import ReferenceMismatch, UsageError
from raykto.workers.model.loading.spec import ModelSpec, Shape
from raykto.workers.model.sizing.memory import Fit, Footprint, choose_fit
from raykto.workers.plan import SLOT
from raykto.workers.records import Sequence
from raykto.workers.reference.scorer import disagreement
from raykto.workers.reference.vllm_scorer import summed

H100 = 85e9
SMALL = Shape("1.5B", 1_544_000_000, 47_000_000, 233_000_000, 0, 28, 1536, 1536, 256, 8960, 151936)
MEDIUM = Shape("8B", 8_030_000_000, 218_000_000, 1_051_000_000, 0, 32, 4096, 4096, 1024, 14336, 128256)
LARGE = Shape("70B", 70_550_000_000, 856_000_000, 2_101_000_000, 0, 80, 8192, 8192, 1024, 28672, 128256)


def fit(shape, workers, memory=H100, **changes):
    return choose_fit(Footprint(Shape(**vars(shape) | changes), "bf16"), Config(), workers, memory, True, 4096)


def test_what_fits_is_chosen_by_itself():
    assert (fit(SMALL, 8).sharded, fit(SMALL, 8).checkpointing) == (False, False)
    assert not fit(MEDIUM, 1, lora_parameters=42_000_000).checkpointing
    assert fit(MEDIUM, 1, 40e9, lora_parameters=42_000_000).checkpointing
    assert fit(MEDIUM, 8).sharded and (fit(LARGE, 32).sharded, fit(LARGE, 32).checkpointing) == (True, True)
    with pytest.raises(UsageError, match="--lora.rank"):
        fit(MEDIUM, 1)


def test_running_out_of_memory_shrinks_then_says_what_to_change():
    mailbox, tried = Mailbox(Fit(4096, False, False), longest=1500, may_shard=True), []
    for _ in range(5):
        mailbox.failed(["OutOfMemoryError: CUDA out of memory"])
        tried.append(mailbox.shrunk_fit())
    kind, error = mailbox.collect(False)[-1]
    assert tried[:4] == [
        Fit(2048, False, False),
        Fit(1500, False, False),
        Fit(1500, True, False),
        Fit(1500, True, True),
    ]
    assert kind == "fatal" and "--max_length" in str(error)


def gpus(count, vllm=True):
    nodes = (Nodes(4, 0), *[Nodes(96, 8)] * (count // 8))
    return Resources(nodes, nodes, Device(H100, True, vllm))


def test_workers_divide_the_cluster():
    nodes = (Nodes(0, 0), Nodes(8, 0), Nodes(8, 0))
    cpus = Resources(nodes, nodes, Device(32e9))
    assert [cpus.trainers(Config(workers=count)).cpus for count in (None, 2, 3, 16)] == [8, 8, 4, 1]
    assert str(gpus(16).trainers(Config(batch_size=64))) == "16 x (8 CPU, 1 GPU)"
    assert gpus(16).trainers(Config(), side_by_side=4).count == 4
    growing = Resources((Nodes(4, 0),), (Nodes(4, 0), Nodes(96, 8, count=4)))
    assert growing.trainers(Config()).count == 8 and growing.trainers(Config(workers=32)).count == 32
    with pytest.raises(UsageError, match="at most 32"):
        growing.trainers(Config(workers=33))


def reference_stage(shape, resources, quantize=False, adapter=None, **options):
    inputs = SimpleNamespace(
        request=SimpleNamespace(config=Config(**options)),
        reference=SimpleNamespace(spec=ModelSpec("m", adapter=adapter, quantize=quantize)),
    )
    data = SimpleNamespace(train=SimpleNamespace(slots=np.zeros((1, 2), SLOT)), held_out=None)
    return Reference(inputs, data, np.arange(1), resources, Footprint(shape, "bf16", quantize))


def test_the_engine_and_its_gpus_follow_the_model():
    assert reference_stage(MEDIUM, gpus(8)).engines == ["vllm", "torch"]
    assert (
        reference_stage(MEDIUM, gpus(8), quantize=True).engines
        == reference_stage(MEDIUM, gpus(8, vllm=False)).engines
        == ["torch"]
    )
    large = reference_stage(LARGE, gpus(32))
    assert large.engines == ["vllm"] and (large.share("vllm").count, large.share("vllm").gpus) == (8, 4)
    with pytest.raises(UsageError, match="--reference.engine vllm"):
        reference_stage(LARGE, gpus(32, vllm=False))


def test_vllm_is_passed_over_where_it_would_score_another_model():
    longrope = Shape(**vars(SMALL) | {"rotary_switch": 4096})
    assert (
        reference_stage(longrope, gpus(8)).engines == reference_stage(SMALL, gpus(8), adapter="a").engines == ["torch"]
    )
    assert reference_stage(longrope, gpus(8), max_length=4095).engines == ["vllm", "torch"]
    with pytest.raises(UsageError, match="rotary"):
        reference_stage(longrope, gpus(8), reference=config.Reference(engine="vllm"))


def vllm_output(logps=(-1.0, -2.0), ids=(1, 2, 3, 4), cached=1):
    scores = None if logps is None else np.array(logps, np.float32)[:, None]
    return SimpleNamespace(prompt_token_ids=ids, num_cached_tokens=cached), scores


def test_vllms_scores_are_summed_over_scored_tokens():
    sequence = Sequence(np.array([1, 2]), np.array([3, 4]))
    assert summed(sequence, *vllm_output()) == -3
    assert summed(replace(sequence, labels=np.array([3, -100])), *vllm_output()) == -1


@pytest.mark.parametrize(
    "fault",
    [{"logps": each} for each in (None, [-1], [-1, 0.5], [-1, np.nan], [-1, -np.inf])]
    + [{"ids": [1, 2, 3, 5]}, {"cached": 2}, {"cached": None}],
)
def test_vllms_results_are_checked(fault):
    with pytest.raises(ReferenceMismatch):
        summed(Sequence(np.array([1, 2]), np.array([3, 4])), *vllm_output(**fault))


def test_the_bf16_tolerance_grows_with_length():
    tokens, zeros = np.array([300, 300, 10, 1]), np.zeros(4)
    assert disagreement(np.array([2.0, -3.0, 0.4, 0.2]), zeros, tokens, "bf16") is None
    assert disagreement(0.3 * tokens, zeros, tokens, "bf16") and disagreement(
        np.array([np.nan, 0, 0, 0]), zeros, tokens, "bf16"
    )
