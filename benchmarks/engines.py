"""specloom and its peers behind one face: generate(prompts, count), greedy, through each one's public interface."""

import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch


class Specloom:
    def __init__(self, path: Path, quantize: str | None = None) -> None:
        import specloom

        self.model = specloom.load(path, device="cpu", backend="cpu", quantize=quantize)
        self.vocabulary = self.model([[0]]).logits.shape[-1]

    def generate(self, prompts: list[list[int]], count: int) -> None:
        self.model.generate_batch(prompts, count, temperature=0, ignore_eos=True)

    def logits(self, prompt: list[int]) -> np.ndarray:
        return self.model([prompt]).logits[0, -1].numpy()


class Transformers:
    def __init__(self, folder: Path) -> None:
        import transformers

        transformers.logging.set_verbosity_error()  # it warns of each GPU-only kernel that it lacks
        transformers.logging.disable_progress_bar()
        self.model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)

    def generate(self, prompts: list[list[int]], count: int) -> None:
        self.times(prompts, count)

    def times(self, prompts: list[list[int]], count: int) -> list[float]:
        """The clock's time after each token."""
        ids = torch.tensor(prompts)
        times = []
        streamer = SimpleNamespace(put=lambda _: times.append(time.perf_counter()), end=lambda: None)
        with torch.inference_mode():
            self.model.generate(
                ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False, streamer=streamer
            )
        if len(times) != count + 1:  # the prompt comes first
            raise RuntimeError("transformers stopped early, which would flatter it")
        return times[1:]


class LlamaCpp:
    """The C interface, since the Python wrapper's own loop is slower and takes one sequence at a time."""

    _quiet = None

    def __init__(self, path: Path, threads: int, repack: bool = True) -> None:
        import llama_cpp

        self.api = llama_cpp
        self.threads = threads
        self.contexts = []
        self.silence()
        settings = llama_cpp.llama_model_default_params()
        settings.load_mode = llama_cpp.LLAMA_LOAD_MODE_NONE  # a system may drop mapped weights between its turns
        settings.use_extra_bufts = repack
        self.model = llama_cpp.llama_model_load_from_file(bytes(path), settings)
        if not self.model:
            raise RuntimeError(f"llama.cpp cannot load {path}")
        self.vocabulary = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(self.model))

    @classmethod
    def silence(cls) -> None:
        import llama_cpp

        cls._quiet = cls._quiet or llama_cpp.llama_log_callback(lambda *_: None)
        llama_cpp.llama_log_set(cls._quiet, None)
        llama_cpp.llama_backend_init()

    def context(self, sequences: int, length: int, flash: bool) -> "LlamaContext":
        self.contexts.append(LlamaContext(self, sequences, length, flash))
        return self.contexts[-1]

    def close(self) -> None:
        for context in self.contexts:
            self.api.llama_batch_free(context.batch)
            self.api.llama_free(context.handle)
        self.api.llama_model_free(self.model)


class LlamaContext:
    """Room for so many sequences of so many tokens."""

    def __init__(self, owner: LlamaCpp, sequences: int, length: int, flash: bool) -> None:
        api = self.api = owner.api
        settings = api.llama_context_default_params()
        settings.n_ctx = sequences * -(-length // 256) * 256
        settings.n_seq_max = sequences
        settings.n_batch = max(settings.n_batch, sequences * length)
        settings.n_threads = settings.n_threads_batch = owner.threads
        settings.flash_attn_type = api.LLAMA_FLASH_ATTN_TYPE_ENABLED if flash else api.LLAMA_FLASH_ATTN_TYPE_DISABLED
        self.handle = api.llama_init_from_model(owner.model, settings)
        self.vocabulary = owner.vocabulary
        self.batch = api.llama_batch_init(sequences * length, 0, 1)

    def generate(self, prompts: list[list[int]], count: int) -> None:
        for _ in self.steps(prompts, count):
            pass

    def steps(self, prompts: list[list[int]], count: int):
        """The logits of each sequence, at each of `count` steps."""
        self.api.llama_memory_clear(self.api.llama_get_memory(self.handle), False)
        runs = prompts
        position = 0
        for _ in range(count):
            yield (logits := self._decode(runs, position))
            runs, position = [[int(row.argmax())] for row in logits], position + len(runs[0])

    def logits(self, prompt: list[int]) -> np.ndarray:
        return next(self.steps([prompt], 1))[0].copy()

    def _decode(self, runs: list[list[int]], position: int) -> list[np.ndarray]:
        batch = self.batch
        row = 0
        last_rows = []
        for sequence, run in enumerate(runs):
            for offset, token in enumerate(run):
                batch.token[row] = token
                batch.pos[row] = position + offset
                batch.logits[row] = offset == len(run) - 1
                batch.n_seq_id[row] = 1
                batch.seq_id[row][0] = sequence
                row += 1
            last_rows.append(row - 1)
        batch.n_tokens = row
        if status := self.api.llama_decode(self.handle, batch):
            raise RuntimeError(f"llama_decode returned {status}")
        rows = (self.api.llama_get_logits_ith(self.handle, row) for row in last_rows)
        return [np.ctypeslib.as_array(row, (self.vocabulary,)) for row in rows]
