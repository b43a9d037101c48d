"""A model for lm-evaluation-harness. It tokenises, cuts and stops as the harness's `hf` model does."""

import random
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
from tqdm import tqdm

from specloom.engine.chat.template import ChatTemplate
from specloom.engine.jobs import Completion, Generation, Job, Scoring
from specloom.engine.loader import load
from specloom.engine.model import Model, engine_of, inputs_of
from specloom.errors import RequestError

AnyJob = TypeVar("AnyJob", bound=Job)

_TOP_K = 50  # what transformers samples with, unless it is told otherwise


@register_model("specloom")
class HarnessModel(TemplateLM):
    def __init__(
        self,
        pretrained: str | Model,
        add_bos_token: bool | None = None,
        prefix_token_id: int | None = None,
        max_gen_toks: int = 256,
        chat_template_args: Mapping[str, Any] | None = None,
        enable_thinking: bool | None = None,
        think_end_token: str | None = None,
        batch_size: object = None,
        max_batch_size: object = None,
        **loading: Any,
    ) -> None:
        """The engine makes its own batches, so the harness's sizes are ignored. The rest are options of `load`."""
        super().__init__()
        self.model = pretrained if isinstance(pretrained, Model) else load(pretrained, **loading)
        if self.model.tokenizer is None:
            raise RequestError(f"{pretrained} has no tokenizer, so it cannot be evaluated on text.")
        inputs_of(self.model).require_head()
        self.tokenizer = self.model.tokenizer
        self.max_length = inputs_of(self.model).context
        self._add_start = add_bos_token
        self._prefix = prefix_token_id
        self._longest_answer = max_gen_toks
        self._variables = dict(chat_template_args or {})
        if enable_thinking is not None:
            self._variables["enable_thinking"] = enable_thinking
        self._thinking_end = think_end_token

    @property
    def eot_token_id(self) -> int:
        return self.tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> int:
        for token in (self._prefix, self.tokenizer.bos_token_id, self.eot_token_id):
            if token is not None:
                return token
        raise RequestError("this tokenizer has no start or end token. Give --model_args prefix_token_id=N.")

    @property
    def tokenizer_name(self) -> str:
        return self.tokenizer.name_or_path.replace("/", "__")

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        if add_special_tokens is None:
            started = string.startswith(self.tokenizer.decode([self.prefix_token_id]))
            add_special_tokens = self._add_start is not False and not started
        return self.tokenizer.encode(string, add_special_tokens=add_special_tokens, verbose=False)

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        variables = {**self._variables, "continue_final_message": not add_generation_prompt}
        return ChatTemplate(self.tokenizer, inputs_of(self.model).spellings, variables, []).render(chat_history)

    def _loglikelihood_tokens(
        self, requests: Sequence[tuple[Any, list[int], list[int]]], disable_tqdm: bool = False, **_: Any
    ) -> list[tuple[float, bool]]:
        jobs = [self._scoring(context, continuation) for _, context, continuation in requests]
        for index, job in self._finished(jobs, disable_tqdm):
            if (texts := requests[index][0]) is not None:
                self.cache_hook.add_partial("loglikelihood", texts, (job.logprob, job.greedy))
        return [(job.logprob, job.greedy) for job in jobs]

    def loglikelihood_rolling(self, requests: list[Instance], disable_tqdm: bool = False) -> list[float]:
        documents = []
        for request in requests:
            ids = self.tok_encode(request.args[0])
            windows = get_rolling_token_windows(ids, self.prefix_token_id, self.max_length, context_len=1)
            documents.append([(None, context, rest) for context, rest in map(make_disjoint_window, windows)])
        scores = iter(self._loglikelihood_tokens([each for windows in documents for each in windows], disable_tqdm))
        totals = [sum((next(scores)[0] for _ in windows), 0.0) for windows in documents]
        for request, total in zip(requests, totals, strict=True):
            self.cache_hook.add_partial("loglikelihood_rolling", request.args, total)
        return totals

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        settings = [normalize_gen_kwargs(request.args[1], self._longest_answer) for request in requests]
        jobs = [self._generation(request.args[0], each) for request, each in zip(requests, settings, strict=True)]
        texts = [""] * len(jobs)
        for index, job in self._finished(jobs, disable_tqdm):
            until = [stop for stop in settings[index]["until"] if stop]
            text = self.tokenizer.decode(Completion.of(job.pieces).token_ids, skip_special_tokens=True)
            texts[index] = postprocess_generated_text(text, until, self._thinking_end)
            self.cache_hook.add_partial("generate_until", requests[index].args, texts[index])
            job.pieces.clear()
        return texts

    def _scoring(self, context: list[int], continuation: list[int]) -> Scoring:
        room = self.max_length + 1 - len(continuation)  # the last token is only predicted
        if room < 1:
            raise RequestError(
                f"a continuation has {len(continuation):,} tokens, but the context is {self.max_length:,}."
            )
        job = Scoring((context or [self.prefix_token_id])[-room:], continuation)
        if not job.done:
            inputs_of(self.model).check(job.sequence.tokens)
        return job

    def _generation(self, context: str, settings: Mapping[str, Any]) -> Generation:
        options = {key: value for key, value in settings.items() if key not in ("until", "max_gen_toks", "do_sample")}
        if (beams := options.pop("num_beams", None)) not in (None, 1):
            raise RequestError(f"the task asks for {beams} beams, but there is no beam search. Give num_beams=1.")
        if not settings["do_sample"]:
            options["temperature"] = 0.0  # whatever the checkpoint's generation config says
        elif "top_k" not in options and "top_k" not in inputs_of(self.model).defaults.from_checkpoint:
            options["top_k"] = _TOP_K
        longest = settings["max_gen_toks"]
        if longest >= self.max_length:
            raise RequestError(
                f"the task asks for {longest:,} new tokens, but the context is {self.max_length:,}. "
                "Lower it with --gen_kwargs max_gen_toks=N."
            )
        ids = (self.tok_encode(context) or [self.prefix_token_id])[longest - self.max_length :]
        if "max_length" in options:  # transformers' name for a limit that counts the prompt
            longest = max(1, options.pop("max_length") - len(ids))
        # Stop strings are meant for the answer, and would cut the thinking short.
        special = inputs_of(self.model).spellings.ids
        stops = [stop for stop in settings["until"] if stop and (stop in special or not self._thinking_end)]
        seed = random.getrandbits(63)  # the harness has seeded this module
        options = {"seed": seed, **options, "max_new_tokens": longest, "stop": stops}
        return inputs_of(self.model).generation(ids, inputs_of(self.model).options(options))

    def _finished(self, jobs: Sequence[AnyJob], quiet: bool) -> Iterator[tuple[int, AnyJob]]:
        """Run in the order of their tokens, so that those with a prefix in common meet in the cache."""
        order = sorted(range(len(jobs)), key=lambda index: jobs[index].sequence.tokens)
        engine = engine_of(self.model)
        with engine.running([jobs[index] for index in order]):
            for index in tqdm(order, desc="Running requests", disable=quiet):
                engine.wait(jobs[index])
                yield index, jobs[index]
