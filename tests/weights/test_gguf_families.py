"""A sample of families through llama.cpp's converter and our export. benchmarks/gguf_proof.py takes them all."""

from contextlib import closing

import pytest
import torch

from specloom.parity.against.folders import case_of, write_example
from specloom.parity.against.judging import judge
from specloom.parity.against.llama_cpp import FILE, Converter, Export, GgufReading
from specloom.parity.against.variants import usual_configs
from specloom.parity.fuzz.fuzzing import Fuzzer
from specloom.parity.reference import quietly
from support import gguf_files, llama_cpp

SAMPLE = {  # each with options that are not the usual ones
    "deepseek_v3": {"first_k_dense_replace": 1, "routed_scaling_factor": 0.6, "n_shared_experts": 2},
    "gemma3_text": {"rms_norm_eps": 0.03},
    "gemma4_text": {"final_logit_softcapping": 2.0},
    "glm4_moe": {"use_qk_norm": True},
    "gpt_oss": {"num_key_value_heads": 1},
    "granitemoehybrid": {"residual_multiplier": 0.3, "logits_scaling": 2.0},
    "lfm2": {"conv_L_cache": 4},
    "nemotron_h": {},
    "olmo3": {"tie_word_embeddings": False},
    "phi3": {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0, "partial_rotary_factor": 0.5}},
}


@pytest.fixture(scope="module")
def converter():
    with closing(Converter(llama_cpp.source())) as converter:
        yield converter


@pytest.mark.parametrize("model_type", SAMPLE)
def test_both_files_give_transformers_logits_and_hold_the_same_tensors(tmp_path, converter, model_type):
    space = Fuzzer.of(model_type).space
    hints = GgufReading(converter).hints(model_type)
    files = []
    with quietly():
        config = next(usual_configs(space, hints)).config(SAMPLE[model_type])
        trial, tokens = write_example(space, case_of(config, 0), tmp_path, hints.get("class"))
        for writer in (converter, Export({})):
            outcome = judge(GgufReading(writer), trial, tokens)
            assert outcome.verdict is None, f"{writer.name}: {outcome.message}"
            files.append(gguf_files.contents(tmp_path / FILE)[1])
            (tmp_path / FILE).unlink()
    theirs, ours = files
    shared = theirs.keys() & ours.keys()
    assert len(shared) > 0.8 * len(theirs)  # the others are fused in one file and apart in the other
    if model_type == "nemotron_h":  # nothing rotates, so queries and keys may be in any one order
        shared = {name for name in shared if not name.endswith(("attn_q.weight", "attn_k.weight"))}
    for name in shared:
        torch.testing.assert_close(ours[name].squeeze(), theirs[name].squeeze(), msg=name)
