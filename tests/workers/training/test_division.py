import numpy as np
import pytest

from raykto.workers.model.packed.forest import tree_tokens
from raykto.workers.plan import load_sequences
from raykto.workers.records import Sequence
from raykto.workers.training.division import Division
from tests.support import local, tiny
from tests.support.forests import random_forest


def divided(examples, workers, budget, shared=True):
    """For each worker, the tokens of each of its micro-batches."""
    division = Division(examples, [0] * len(examples), shared)
    shares = [division.micro_batches(rank, workers, budget) for rank in range(workers)]
    assert sorted(example for share in shares for batch in share for example in batch) == list(range(len(examples)))

    def tokens(batch):
        sequences = [sequence for example in batch for sequence in examples[example]]
        count = tree_tokens(sequences) if shared else sum(len(each) - 1 for each in sequences)
        assert count <= budget or len(batch) == 1
        return count

    return [list(map(tokens, share)) for share in shares]


@pytest.mark.parametrize("seed", range(60))
def test_every_example_is_in_one_micro_batch_within_the_budget(seed):
    sequences, width = [each for _, each in sum(random_forest(seed), [])], 1 + seed % 2
    examples = [sequences[at : at + width] for at in range(0, len(sequences) - width + 1, width)]
    divided(examples, workers=1 + seed % 5, budget=[1, 40, 80][seed % 3], shared=seed % 7 > 0)
    assert divided(examples, 1, 10_000) == [[tree_tokens(sum(examples, []))]]


@pytest.mark.parametrize("rows", [tiny.feedback(64), tiny.rated_turns(64, systems=2)])
def test_workers_get_about_the_same_tokens_and_repeat_little(rows, model, tmp_path):
    _, data = local.prepare(tmp_path, model=model, data=tiny.write_rows(tmp_path / "rows.jsonl", rows))
    examples = [load_sequences(data.store, slots[:1]) for slots in data.train.slots]
    loads = list(map(sum, divided(examples, 4, 10_000)))
    assert max(loads) < 1.25 * min(loads) and sum(loads) < 1.25 * tree_tokens(sum(examples, []))


def test_a_tree_too_large_for_one_micro_batch_is_cut_between_its_conversations():
    system, examples = np.arange(100), []
    for conversation in range(6):
        turns = np.r_[system, np.full(50, 200 + conversation)].astype(np.int32)
        examples += [[Sequence(turns[: end - 5], turns[end - 5 : end])] for end in (120, 135, 150)]
    assert divided(examples[::-1], 1, 200) == [[198, 198, 198]]
