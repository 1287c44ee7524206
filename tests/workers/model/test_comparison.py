import copy

import numpy as np
import pytest
import torch

from raykto.workers.errors import is_out_of_memory
from raykto.workers.model import comparison
from raykto.workers.model.comparison import choose_path
from raykto.workers.model.logprobs import LogProbs
from raykto.workers.model.packed import blockwise
from raykto.workers.model.trial import Trial
from raykto.workers.records import Sequence
from tests.support import plain, tiny
from tests.support.forests import CPU


def chosen(model, precision="fp32", **options):
    logprobs = LogProbs(model, precision, CPU)
    return logprobs, choose_path(logprobs, 512, **options)


def test_the_fastest_path_leaves_no_objection_and_no_gradient():
    logprobs, objections = chosen(tiny.build_model())
    assert (logprobs.path.kernel, logprobs.path.fusion, objections) == ("blockwise", "cpu kernels", [])
    assert all(parameter.grad is None for parameter in logprobs.parameters())


def test_the_comparison_alone_catches_a_model_that_cannot_be_packed(monkeypatch):
    monkeypatch.setattr(comparison, "_may_pack", lambda model: True)
    assert not chosen(tiny.build_model("lfm2", layer_types=["conv", "full_attention"]))[0].path.packed


def test_a_head_that_cannot_be_imitated_is_left_to_the_model():
    model = tiny.build_model()
    model.register_forward_hook(lambda module, inputs, output: type(output)(logits=output.logits.sin()))
    own, (logprobs, _) = copy.deepcopy(model), chosen(model)
    assert str(logprobs.path) == "packed, the model's own head"
    sequence = Sequence(np.arange(5, 12, dtype=np.int32), np.arange(20, 29, dtype=np.int32))
    expected = plain.logp(own, sequence.prompt, sequence.completion).item()
    assert logprobs.score([sequence], 100).sum() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(("precision", "factor"), [("fp32", 0.98), ("bf16", 0)])
def test_right_scores_with_wrong_gradients_are_refused(precision, factor, monkeypatch):
    backward = blockwise._attend_backward

    def wrong_for_keys(*arguments):
        for_query, for_key, *rest = backward(*arguments)
        return for_query, for_key * factor, *rest

    monkeypatch.setattr(blockwise, "_attend_backward", wrong_for_keys)
    logprobs, objections = chosen(tiny.build_model(), precision)
    assert not logprobs.path.packed and "own gradients" in objections[0]


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB"),
        RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 9 bytes"),
        RuntimeError("backend='inductor' raised:\nOutOfMemoryError: CUDA out of memory"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
        MemoryError(),
    ],
)
@pytest.mark.parametrize("where", ["_attend", "_attend_backward"])
def test_running_out_of_memory_is_no_reason_for_a_slower_path(error, where, monkeypatch):
    def fail(*_):
        raise error

    monkeypatch.setattr(blockwise, where, fail)
    with pytest.raises(type(error)):
        chosen(tiny.build_model())


def test_a_kernel_whose_tiles_do_not_fit_is_a_reason():
    assert not is_out_of_memory("InductorError: No valid triton configs. OutOfMemoryError: out of resource: triton_tem")


def test_a_gradient_that_is_missing_counts_as_zero():
    full, unvisited = {"experts.0.w": torch.ones(3)}, {"experts.1.w": torch.zeros(3)}
    assert Trial(np.zeros(1), full).gradient_error(Trial(np.zeros(1), full | unvisited)) == 0
    assert Trial(np.zeros(1), unvisited).gradient_error(Trial(np.zeros(1), full)) > 0.9


def test_a_missing_compiler_is_reported(monkeypatch):
    monkeypatch.setattr(comparison, "compile_tokenwise", lambda function: 1 / 0)
    logprobs, [objection] = chosen(tiny.build_model(), compiled=True)
    assert "needs a C compiler" in objection and str(logprobs.path) == "packed"
