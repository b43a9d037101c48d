"""Runs a GGUF file in llama.cpp, through llama-cpp-python, as precisely as llama.cpp can."""

import llama_cpp
import numpy as np

from specloom.parity.against.children.forks import serve

DECODED = 3  # tokens at the end that go in one at a time, through the cache


def run(file: str, tokens: list[int], logits: str, flash_attention: bool) -> None:
    options = llama_cpp.llama_model_default_params()
    options.n_gpu_layers = 0
    options.use_extra_bufts = False  # some of them round activations
    model = llama_cpp.llama_model_load_from_file(file.encode(), options)
    if not model:
        raise ChildProcessError  # llama.cpp has printed why
    settings = llama_cpp.llama_context_default_params()
    settings.n_ctx = settings.n_batch = settings.n_ubatch = len(tokens)
    settings.n_threads = settings.n_threads_batch = 1
    settings.type_k = settings.type_v = llama_cpp.GGML_TYPE_F32
    settings.flash_attn_type = llama_cpp.LLAMA_FLASH_ATTN_TYPE_DISABLED
    if flash_attention:
        settings.flash_attn_type = llama_cpp.LLAMA_FLASH_ATTN_TYPE_ENABLED
    context = llama_cpp.llama_init_from_model(model, settings)
    if not context:
        raise ChildProcessError
    width = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))
    batch = llama_cpp.llama_batch_init(len(tokens), 0, 1)
    starts = [0, *range(max(1, len(tokens) - DECODED), len(tokens))]
    rows = []
    for start, end in zip(starts, [*starts[1:], len(tokens)], strict=True):
        batch.n_tokens = end - start
        for index, position in enumerate(range(start, end)):
            batch.token[index] = tokens[position]
            batch.pos[index] = position
            batch.n_seq_id[index] = 1
            batch.seq_id[index][0] = 0
            batch.logits[index] = True
        if llama_cpp.llama_decode(context, batch):
            raise ChildProcessError
        for index in range(end - start):
            rows.append(np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(context, index), (width,)).copy())
    np.stack(rows).tofile(logits)


if __name__ == "__main__":
    llama_cpp.llama_backend_init()
    llama_cpp.llama_log_set(llama_cpp.llama_log_callback(0), None)  # everything to standard error
    serve(run, llama_cpp.__version__)
