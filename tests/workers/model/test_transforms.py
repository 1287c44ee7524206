import re
from functools import partial

import pytest

from raykto.workers.model.cpu import linear
from raykto.workers.model.logprobs import LogProbs
from raykto.workers.model.path import Path
from raykto.workers.model.transforms import checkpointing, last_layer
from tests.support import tiny
from tests.support.cluster import REPOSITORY
from tests.support.forests import CPU, check_against_plain, on_path

FAST = Path("blockwise", True, "cpu kernels")


def wrappers(module):
    found, forward = [], module.forward
    while isinstance(forward, partial):
        found.append(forward.func)
        forward = forward.args[1]
    return found


def test_a_later_transform_wraps_an_earlier_one_however_often_they_are_applied():
    logprobs, _ = on_path(FAST, checkpointing=True)
    logprobs.use(Path())
    logprobs.use(FAST)
    first, last = logprobs.model.model.layers
    assert wrappers(first) == [checkpointing._recomputed]
    assert wrappers(last) == [checkpointing._recomputed, last_layer._forward]


def test_the_plain_path_restores_the_model_and_a_forward_of_its_own():
    model, calls = tiny.build_model(), []
    layer = model.model.layers[-1]
    own = layer.forward = lambda *args, inner=layer.forward, **kwargs: (calls.append(1), inner(*args, **kwargs))[1]
    logprobs = LogProbs(model, "fp32", CPU)
    logprobs.use(FAST)
    check_against_plain(logprobs, tiny.build_model().eval(), seed=0)
    logprobs.use(Path())
    assert calls and layer.forward is own and "forward" not in vars(layer.mlp)


@pytest.mark.parametrize("seed", range(2))
def test_products_through_onednn(seed, monkeypatch):
    """They are used by default only on processors with AVX-512."""
    monkeypatch.setattr(linear, "has_onednn", lambda: True)
    logprobs, own = on_path(FAST)
    assert wrappers(logprobs.model.model.layers[0].mlp.up_proj) == [linear.forward]
    check_against_plain(logprobs, own, seed)


def test_one_file_replaces_forward():
    sources = (REPOSITORY / "raykto").rglob("*.py")
    assert [path.name for path in sources if re.search(r"\.forward = ", path.read_text())] == ["stack.py"]
