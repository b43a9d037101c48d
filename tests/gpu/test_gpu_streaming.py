"""Streamed experts on the Triton kernels, with host memory behind the cache and graphs around each fetch."""

from contextlib import nullcontext
from types import SimpleNamespace

import specloom
from specloom.engine.expert_streaming import streaming
from specloom.engine.model import engine_of
from support import tiny
from support.gpu import DEVICE

SMALL = {"num_attention_heads": 2, "num_key_value_heads": 1, "num_experts_per_tok": 3}


def test_fetches_run_between_graphs(tmp_path, monkeypatch):
    monkeypatch.setattr(streaming, "BACKED_BY_HOST", (DEVICE.type,))
    reference, prompt, graphs = tiny.saved(tmp_path, "qwen3_moe", **SMALL), tiny.tokens(2), []
    model = specloom.load(tmp_path, device=DEVICE, backend="triton", memory="64MiB", expert_cache=1)
    runner = engine_of(model).runner
    capturer = runner.capturer or SimpleNamespace(on_own_stream=nullcontext, capture=lambda launch: launch)
    runner.capturer = SimpleNamespace(
        on_own_stream=capturer.on_own_stream, capture=lambda launch: graphs.append(launch) or capturer.capture(launch)
    )
    assert model.generate(prompt, 3).token_ids == tiny.greedy(reference, prompt, 3)
    tiny.assert_same(
        runner.latest.logits[0].cpu(), tiny.logits(reference, prompt + tiny.greedy(reference, prompt, 2))[-1]
    )
    assert [graph.args[0] for graph in graphs[-3:]] == [[launch] for launch in runner.latest.launches[::2]]
    assert len(runner.latest.replays) == 5
    assert engine_of(model).stats().experts.host_hits
