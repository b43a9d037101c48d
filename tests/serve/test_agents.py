"""Claude Code, Codex and OpenCode themselves. `make test-agents` installs them, and names their folder."""

import json
import os
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from support import agents, chatting, hosts, tiny

PROGRAMS = os.environ.get("SPECLOOM_AGENTS")

pytestmark = pytest.mark.skipif(not PROGRAMS, reason="the agents are absent: run `make test-agents`")


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """A hybrid, whose state can be reused only where it was saved, under a template that refuses much."""
    folder = tmp_path_factory.mktemp("model")
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer.add_tokens([*chatting.MARKERS, "<tool_response>", "</tool_response>"])
    tokenizer.chat_template = (chatting.trl_templates() / "qwen3_8.jinja").read_text()
    tokenizer.save_pretrained(folder)
    tiny.saved(folder, "qwen3_5_text", vocab_size=len(tokenizer), max_position_embeddings=65536)
    return folder


@pytest.mark.parametrize("name", agents.AGENTS)
def test_an_agent_edits_a_file_and_each_turn_reuses_the_last(checkpoint, name):
    done = json.loads(hosts.run_alone(agents.mend_a_file, checkpoint, Path(PROGRAMS, name)))
    assert done["status"] == 0, done["err"]
    assert done["file"] == agents.BEFORE.replace(agents.OLD_LINE, agents.NEW_LINE), done["prompts"][-1][-2000:]
    assert agents.LAST_WORDS in done["out"]
    assert not [line for line in done["responses"] if "/v1/" in line and 'status="200"' not in line]
    last = max(done["prompts"], key=len)
    assert "Step 0." in last and "Step 1." in last  # its thinking came back
    first, second, third = sorted(done["counts"])[-3:]  # any others are short, and ask for a title
    print(f"\n{name}: the second turn reused {second[1]:,} of the first's {first[0]:,} tokens")
    assert second[1] >= 0.9 * first[0] and third[1] >= 0.9 * second[0]
