"""lm-evaluation-harness gives the same scores through our adapter as through its own for transformers."""

import copy
import json
from functools import partialmethod

import pytest
import torch
import transformers
import yaml

import specloom
from specloom.engine.model import engine_of
from support import tiny
from support.hub import downloaded

pytest.importorskip("lm_eval")
pytest.importorskip("accelerate")

import datasets
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

from specloom.tools.evaluate import HarnessModel

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
DOCUMENTS = [
    {"text": "The capital of France is", "choices": ["Rome", "Paris", "a small town"], "label": 1},
    {"text": "Two plus two is", "choices": ["four", "not a number"], "label": 0},
    {"text": "Ice is", "choices": ["warm", "cold"], "label": 0},
]
TASKS = {
    "choose": {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "label"},
    "read": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "text"},
    "write": {
        "output_type": "generate_until",
        "doc_to_target": " {{choices[label]}}",
        "generation_kwargs": {"until": [".", ","], "max_gen_toks": 3},
    },
}


@pytest.fixture(autouse=True)
def _quick_and_offline(monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)  # which would call a server
    monkeypatch.setattr("lm_eval.evaluator.add_env_info", lambda _: None)  # which runs pip
    monkeypatch.setattr("lm_eval.__main__.setup_logging", lambda: None)  # which would keep one test's stderr
    monkeypatch.setattr(TaskManager, "__init__", partialmethod(TaskManager.__init__, include_defaults=False))


@pytest.fixture
def task_flags(tmp_path):
    (tmp_path / "data.json").write_text(json.dumps(DOCUMENTS))
    data = {"data_files": {"test": str(tmp_path / "data.json")}, "cache_dir": str(tmp_path / "cache")}
    for name, task in TASKS.items():
        common = {"task": name, "dataset_path": "json", "dataset_kwargs": data, "test_split": "test"}
        (tmp_path / f"{name}.yaml").write_text(yaml.safe_dump(common | {"doc_to_text": "text"} | task))
    return ["--tasks", *(str(tmp_path / f"{name}.yaml") for name in TASKS)]


def test_smollm2_gets_the_same_scores(cli, task_flags, monkeypatch):
    folder = str(downloaded(NAME))
    import lm_eval

    runs, evaluate = [], lm_eval.simple_evaluate

    def with_both(**arguments):
        theirs = {"model": "hf", "model_args": {"pretrained": folder, "dtype": "float32"}, "batch_size": 8}
        for changes in ({}, theirs):
            runs.append(
                evaluate(**arguments | changes | {"log_samples": True, "tasks": copy.deepcopy(arguments["tasks"])})
            )
        return runs[0]

    monkeypatch.setattr(lm_eval, "simple_evaluate", with_both)
    outcome = cli("eval", folder, "--dtype", "float32", "--device", "cpu", *task_flags)
    assert outcome.status == 0 and "word_perplexity" in outcome.out, outcome.err
    ours, theirs = runs
    assert (ours["config"]["model"], theirs["config"]["model"]) == ("specloom", "hf")
    for name in TASKS:
        assert ours["results"][name].keys() == theirs["results"][name].keys()
        assert_alike(list(ours["results"][name].values()), list(theirs["results"][name].values()))
        assert_alike(answers(ours, name), answers(theirs, name))
    assert answers(ours, "write")[0] == " Paris"


def answers(run, name):
    return flat([sample["resps"] for sample in run["samples"][name]])


def flat(value):
    return [leaf for item in value for leaf in flat(item)] if isinstance(value, list | tuple) else [value]


def assert_alike(ours, theirs):
    assert flat(ours) == [pytest.approx(x, rel=2e-4) if isinstance(x, float) else x for x in flat(theirs)]


def requests(*arguments):
    return [Instance("loglikelihood", {}, each, 0) for each in arguments]


def test_windows_cuts_stops_and_templates_are_as_the_hf_models(llama_folder, llama_reference):
    ours = HarnessModel(str(llama_folder), max_context=40, max_batch_tokens=16, device="cpu")
    theirs = HFLM(llama_reference, tokenizer=tiny.tokenizer(), max_length=40)
    long, messages = "The rain in Spain stays mainly in the plain. " * 3, [{"role": "user", "content": "Hi"}]
    likeliest = theirs.generate_until(requests((long, {"max_gen_toks": 12})))[0]
    pairs = requests((long, "abc"), ("", "ab"), ("a ", "b"), ("a", long[:40]), (long, "x"))
    documents = requests((long,), ("a",))
    prompts = requests((long, {"max_gen_toks": 12, "until": [likeliest[-1]]}), ("<s>a", {"max_gen_toks": 9}))
    assert_alike(ours.loglikelihood(pairs), theirs.loglikelihood(pairs))
    assert_alike(ours.loglikelihood_rolling(documents), theirs.loglikelihood_rolling(documents))
    assert ours.generate_until(prompts) == theirs.generate_until(prompts)
    for opening in (True, False):
        assert ours.apply_chat_template(messages, opening) == theirs.apply_chat_template(messages, opening)


@pytest.fixture
def sampling_folder(llama_folder):
    settings = {"do_sample": True, "temperature": 5.0, "repetition_penalty": 1.3, "num_beams": 1}
    tiny.edit_json(llama_folder / "generation_config.json", **settings)
    return llama_folder


@pytest.mark.parametrize("settings", [{}, {"num_beams": 1}, {"top_p": 0.9}, {"do_sample": False}, {"temperature": 0}])
def test_a_task_that_does_not_ask_to_sample_is_greedy_as_with_the_hf_model(sampling_folder, settings):
    ours = HarnessModel(str(sampling_folder), device="cpu")
    theirs = HFLM(transformers.AutoModelForCausalLM.from_pretrained(sampling_folder), tokenizer=tiny.tokenizer())
    prompts = requests(("Hello", {"until": ["<other>"], "max_gen_toks": 12, **settings}))
    (expected,) = theirs.generate_until(prompts)
    assert expected and ours.generate_until(prompts * 3) == [expected] * 3


@pytest.mark.parametrize("top_k", [{}, {"top_k": 0}, {"top_k": 7}])
def test_a_task_that_samples_draws_from_the_tokens_that_transformers_would(sampling_folder, top_k):
    tiny.edit_json(sampling_folder / "generation_config.json", **top_k)
    reference = transformers.AutoModelForCausalLM.from_pretrained(sampling_folder)
    output = reference.generate(
        torch.tensor([[ord("a")]]), max_new_tokens=1, output_scores=True, return_dict_in_generate=True
    )
    kept = int(output.scores[0].isfinite().sum())
    settings = {"until": [], "max_gen_toks": 1, "do_sample": True, "temperature": 2.0}
    options = HarnessModel(str(sampling_folder), device="cpu")._generation("a", settings)._sampler.options
    assert (options.temperature, options.top_k or reference.config.vocab_size) == (2.0, kept)


def test_beam_search_is_refused(llama):
    with pytest.raises(specloom.SpecloomError, match="4 beams"):
        HarnessModel(llama).generate_until(requests(("a", {"num_beams": 4, "max_gen_toks": 2})))


@pytest.mark.parametrize("model_type", ["llama", "qwen3_5_text"])
def test_a_shared_context_is_computed_once_and_gets_no_logits(tmp_path, monkeypatch, model_type):
    reference = tiny.saved(tmp_path, model_type)
    tiny.tokenizer().save_pretrained(tmp_path)
    model, spans = specloom.load(tmp_path, device="cpu"), []
    run = engine_of(model).runner.run
    monkeypatch.setattr(engine_of(model).runner, "run", lambda batch, *rest: spans.extend(batch) or run(batch, *rest))
    context = tiny.tokens(100)
    endings = [tiny.greedy(reference, context, 3), *(tiny.tokens(3, seed) for seed in (1, 2))]
    scores = HarnessModel(model)._loglikelihood_tokens([(None, context, ending) for ending in endings])
    expected = [tiny.logits(reference, context + e)[99:].log_softmax(1)[range(3), e].sum().item() for e in endings]
    assert [score for score, _ in scores] == pytest.approx(expected, rel=2e-4)
    assert [greedy for _, greedy in scores] == [True, False, False]
    assert sum(span.outputs for span in spans) == 9 and sum(len(span.tokens) for span in spans) <= 99 + 9


def test_bad_arguments(refused, llama_folder):
    assert "comes first" in refused("eval", "--tasks", "a", llama_folder)
    assert "not found: nothing" in refused("eval", llama_folder, "--tasks", "nothing")
