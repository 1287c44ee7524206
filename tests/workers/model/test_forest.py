"""Which tokens a forest computes, and who attends to whom, against sets of prefixes."""

import numpy as np
import pytest
from torch.nn.attention.flex_attention import create_mask

from raykto.workers.model.packed import blockwise, flex
from raykto.workers.model.packed.forest import Forest, tree_tokens
from raykto.workers.model.packed.packing import Packer
from raykto.workers.model.passes import rows_within
from raykto.workers.records import IGNORED, Sequence
from tests.support.forests import CPU, prefixes, random_forest


@pytest.mark.parametrize("seed", range(40))
def test_each_shared_run_of_tokens_is_computed_once_whatever_the_budget(seed):
    trained, scored = random_forest(seed)
    sequences, budget = [each for _, each in trained + scored], [2, 7, 1000][seed % 3]
    first, *rest = Packer("blockwise", None, CPU).pack(trained, scored, budget)
    real = [len({row for member in work.members for row in member.rows if row >= 0}) for work in (first, *rest)]
    assert sum(real) == tree_tokens(sequences) == len(prefixes(trained + scored))
    assert real[0] == len(prefixes(trained)) and all(count <= budget for count in real[1:])
    assert [work.ids.numel() for work in (first, *rest)] == [max(2, count) for count in real]
    assert first.with_gradient and not any(work.with_gradient for work in rest)
    assert sum(len(work.uses) for work in (first, *rest)) == sum((each.targets != IGNORED).sum() for each in sequences)


@pytest.mark.parametrize("seed", range(20))
def test_edges_count_the_tokens_of_any_subset(seed):
    items = sum(random_forest(seed), [])
    edges, sizes = Forest([each for _, each in items]).edges()
    for chosen in np.random.RandomState(seed).rand(5, len(items)) < 0.5:
        some = [item for item, taken in zip(items, chosen, strict=True) if taken]
        assert sum(sizes[edge] for edge in set().union(*(edges[slot] for slot, _ in some))) == len(prefixes(some))


def plain_masks(passes, window):
    """For each pass, [its tokens, its past and its tokens], from the prefix that each token ends. None is padding."""

    def sees(query, key):
        return key is not None and query[: len(key)] == key and len(query) - len(key) < (window or np.inf)

    past = []
    for work in passes:
        own = [None] * work.ids.numel()
        for member in work.members:
            for position in np.flatnonzero(member.rows >= 0):
                row = member.rows[position]
                own[row] = tuple(member.sequence.tokens[: position + 1].tolist())
                assert (work.ids[0, row], work.positions[0, row]) == (own[row][-1], position)
        keys = past + own
        itself = np.eye(len(keys), dtype=bool)[len(past) :]
        mask = np.array([[sees(query, key) for key in keys] if query else itself[at] for at, query in enumerate(own)])
        assert all(
            row.sum() == min(len(query), window or np.inf) for row, query in zip(mask, own, strict=True) if query
        )
        yield mask
        kept = work.layout.keep.tolist()
        past = [keys[row] if at == 0 or row > kept[at - 1] else None for at, row in enumerate(kept)]


def tiles_as_mask(counts, columns):
    chosen = np.zeros(columns.shape[2:], bool)
    for row, count in enumerate(counts[0, 0]):
        chosen[row, columns[0, 0, row, :count]] = True
    return chosen.repeat(flex.TILE, axis=0).repeat(flex.TILE, axis=1)


@pytest.mark.parametrize("window", [None, 40, 300])
@pytest.mark.parametrize("seed", range(4))
def test_the_gpu_kernels_mask_and_tiles_are_the_plain_mask(seed, window):
    trained, scored = random_forest(seed, longest=220)
    passes = Packer("flex", window, CPU).pack(trained, scored, 300)
    for work, expected in zip(passes, plain_masks(passes, window), strict=True):
        mask = work.layout.masks[window].block_mask(*expected.shape)
        by_token = create_mask(mask.mask_mod, 1, 1, *expected.shape, device="cpu")[0, 0].numpy()
        partial = tiles_as_mask(mask.kv_num_blocks, mask.kv_indices)
        whole = tiles_as_mask(mask.full_kv_num_blocks, mask.full_kv_indices)
        assert np.array_equal(whole | (partial & by_token), expected) and not (whole & partial).any()
        assert np.array_equal(tiles_as_mask(mask.q_num_blocks, mask.q_indices).T, partial)
        assert np.array_equal(tiles_as_mask(mask.full_q_num_blocks, mask.full_q_indices).T, whole)


def branches(prompt, count, length):
    stem = np.arange(prompt, dtype=np.int32)
    return list(enumerate(Sequence(stem, np.full(length, 9000 + at, np.int32)) for at in range(count)))


@pytest.mark.parametrize(("window", "most"), [(None, 1.3), (256, 2)])
def test_attention_costs_what_the_mask_costs(window, most):
    items = branches(1024, 24, 200)
    needed = np.minimum(Forest([each for _, each in items]).nodes.positions + 1, window or np.inf).sum()
    [work] = Packer("blockwise", window, CPU).pack(items, [], 1)
    mask = work.layout.masks[window]
    blocks = list(blockwise._blocks(mask.table, mask.bias))
    pairs = [(each.rows.stop - each.rows.start) * sum(span.stop - span.start for span in each.spans) for each in blocks]
    assert needed <= sum(pairs) < most * needed and len(mask.bias) < 512 * work.ids.numel()
    [work] = Packer("flex", window, CPU).pack(items, [], 1)
    partial, _, whole, *_ = work.layout.masks[window].tiles
    assert needed <= (partial + whole).sum() * flex.TILE**2 < 2 * most * needed
    assert window or whole.sum() > 2 * partial.sum()


def test_short_branches_read_their_prefix_together():
    [work] = Packer("blockwise", None, CPU).pack(branches(1024, 40, 4), [], 1)
    mask = work.layout.masks[None]
    assert len(list(blockwise._blocks(mask.table, mask.bias))) <= 1024 // blockwise.QUERIES + 3


@pytest.mark.parametrize("budget", [1, 40, 10_000])
def test_rows_hold_every_sequence_once(budget):
    items = sum(random_forest(3), [])
    passes = rows_within(items, True, budget, CPU, 0.1)
    assert sorted(member.slot for work in passes for member in work.members) == list(range(len(items)))
    assert sum(work.ids.numel() for work in passes) <= 1.12 * sum(len(each) for _, each in items)
