from types import SimpleNamespace

import pytest

from raykto.orchestrator.cluster.placement import Node
from raykto.orchestrator.planning.resources import Device, Resources
from raykto.orchestrator.planning.scoring import ScoringPlan
from raykto.workers import config
from raykto.workers.config import Config
from raykto.workers.errors import UsageError
from raykto.workers.model.loading.spec import ModelSpec, Shape
from raykto.workers.model.sizing.memory import Footprint, choose_fit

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


def gpus(count, vllm=True):
    nodes = (Node(4, 0), *[Node(96, 8)] * (count // 8))
    return Resources(nodes, Device(H100, True, vllm))


def test_workers_divide_the_cluster():
    nodes = (Node(0, 0), Node(8, 0), Node(8, 0))
    cpus = Resources(nodes, Device(32e9))
    assert [cpus.trainers(Config(workers=count)).cpus for count in (None, 2, 3, 16)] == [8, 8, 4, 1]
    assert str(gpus(16).trainers(Config(batch_size=64))) == "16 x (8 CPU, 1 GPU)"
    assert gpus(16).trainers(Config(), side_by_side=4).count == 4
    with pytest.raises(UsageError, match="at most 16"):
        gpus(16).trainers(Config(workers=17))


def scoring(shape, resources, quantize=False, adapter=None, **options):
    model = SimpleNamespace(spec=ModelSpec("m", adapter=adapter, quantize=quantize))
    return ScoringPlan(model, Footprint(shape, "bf16", quantize), resources, Config(**options))


def test_the_engine_and_its_gpus_follow_the_model():
    assert scoring(MEDIUM, gpus(8)).engines() == ["vllm", "torch"]
    assert (
        scoring(MEDIUM, gpus(8), quantize=True).engines() == scoring(MEDIUM, gpus(8, vllm=False)).engines() == ["torch"]
    )
    large = scoring(LARGE, gpus(32))
    assert large.engines() == ["vllm"] and (large.share("vllm").count, large.share("vllm").gpus) == (8, 4)
    with pytest.raises(UsageError, match="--reference.engine vllm"):
        scoring(LARGE, gpus(32, vllm=False)).engines()


def test_vllm_is_passed_over_where_it_would_score_another_model():
    longrope = Shape(**vars(SMALL) | {"rotary_switch": 4096})
    assert scoring(longrope, gpus(8)).engines() == scoring(SMALL, gpus(8), adapter="a").engines() == ["torch"]
    assert scoring(longrope, gpus(8), max_length=4095).engines() == ["vllm", "torch"]
    with pytest.raises(UsageError, match="rotary"):
        scoring(longrope, gpus(8), reference=config.Reference(engine="vllm")).engines()
