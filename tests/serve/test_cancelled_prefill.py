"""A client that gives up on a long prompt, and sends it again, goes on from where the prefill had got to."""

import pytest

import specloom
from specloom.engine.model import engine_of
from support import tiny
from support.serving import in_thread, until

SLIDING = {"use_sliding_window": True, "sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
KINDS = {"attention": tiny.config(), "sliding": tiny.config("qwen3", **SLIDING), "hybrid": tiny.config("qwen3_5_text")}


@pytest.mark.parametrize("kind", KINDS)
def test_each_try_keeps_its_chunks(kind):
    cold = specloom.from_config(KINDS[kind], "cpu", prefix_cache=False)
    model = specloom.load(cold, max_batch_tokens=25)
    engine = engine_of(model)
    body = {"prompt": tiny.tokens(150), "max_tokens": 4, "logprobs": 0}
    with in_thread(model) as server:
        for tries in (1, 2):
            with engine.held() as step, server.begin(stream=True, **body) as client:
                until(lambda: engine.stats().waiting)
                step()
                step()
                client.close()
                until(lambda tries=tries: server.metric('requests_total{outcome="disconnected"}') == tries)
                until(lambda: not engine.stats().running)
        done = server.http.post("/v1/completions", json=body).json()
    assert done["usage"]["prompt_tokens_details"]["cached_tokens"] == 100
    expected = [entry.logprob for entry in cold.generate(body["prompt"], 4, logprobs=0).logprobs]
    assert done["choices"][0]["logprobs"]["token_logprobs"] == pytest.approx(expected, abs=2e-4)
