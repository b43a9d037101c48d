"""Compressed attention in the engine: its memory, the prefix cache and speculation; and the table of a router."""

import pytest
import torch

import specloom
from specloom.engine.execute.kv_cache import CacheCost
from specloom.engine.model import loaded_of
from specloom.errors import CheckpointError
from specloom.parity.fuzz.serving import ScheduleDriver
from support import compressed_model, tiny


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compressed")
    return folder, compressed_model.saved(folder)


def test_chunks_that_cut_blocks_change_nothing_far_past_the_budget(saved, backend):
    folder, reference = saved
    ids = tiny.tokens(130)
    with specloom.load(folder, backend=backend, max_batch_tokens=19) as model:
        tiny.assert_same(tiny.logits(model, ids), tiny.logits(reference, ids))


def test_prompts_that_part_within_a_block_share_pages_and_drafts_roll_back(saved):
    stem = tiny.tokens(35)
    with specloom.load(saved[0], prefix_cache=False) as cold:
        driver = ScheduleDriver(cold, spare_pages=6, slots=3, seed=0, speculate=3, max_batch_tokens=16)
        for seed in (1, 2, 1):
            driver.submit(stem + tiny.tokens(8, seed), 12)
            driver.submit(tiny.tokens(5, seed), 5)
            while driver.expected:
                driver.step()
        driver.finish()
        assert driver.cached_tokens >= 64
        driver.model.close()


def test_an_int8_cache_stays_close(backend, tmp_path):
    # With every block and expert chosen, rounding cannot flip a choice.
    reference = compressed_model.saved(tmp_path, index_topk=20, num_experts_per_tok=5)
    ids = tiny.tokens(60)
    with specloom.load(tmp_path, backend=backend, kv_dtype="int8") as model:
        assert 1e-4 < tiny.distance(tiny.logits(model, ids), tiny.logits(reference, ids)) < 0.05


def test_past_the_window_memory_grows_by_blocks(saved):
    with specloom.load(saved[0]) as model:
        cost = CacheCost.of(loaded_of(model).stacks, torch.float32)
    # A page of 16 tokens has four keys and four indexer keys in one layer, and one key in the other.
    assert cost.pages[None] == 4 * (4 * (16 + 12) + 16)
    assert cost.slot == 0


@pytest.mark.parametrize("expert", [5, -1])
def test_a_table_that_names_no_expert_is_refused(tmp_path, expert):
    compressed_model.saved(tmp_path)
    tiny.edit_tensors(tmp_path, lambda tensors: tensors["model.layers.0.ffn.gate.tid2eid"][200].fill_(expert))
    with pytest.raises(CheckpointError, match=f"token_experts of layer 0 name expert {expert}, but the config gives 5"):
        specloom.load(tmp_path)
