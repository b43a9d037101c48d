"""Mamba-1 and Kimi delta attention against llama.cpp, at published sizes cut to a few layers, in bfloat16.

It needs `pip install llama-cpp-python`, and llama.cpp's source for its converter. The engines take turns, and a ratio
is the median of the turns' ratios. llama.cpp runs with flash attention on and off, and the faster counts.

    python benchmarks/mixers.py LLAMA_CPP_SOURCE
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

from engines import Specloom
from geometries import save_sizes
from peers import llama_cpp, specloom_timer
from versus import WORKLOADS, require_agreement

from specloom.kernels.cpu.threads import thread_count

GEOMETRIES = {
    "mamba-790m, 12 layers": {
        "model_type": "mamba",
        "vocab_size": 50_280,
        "hidden_size": 1536,
        "num_hidden_layers": 12,
    },
    # The config's defaults are Kimi Linear 48B's sizes. Dense MLPs leave more of the time to the mixers.
    "kimi-linear-48b, 4 dense layers": {
        "model_type": "kimi_linear",
        "num_hidden_layers": 4,
        "first_k_dense_replace": 4,
        "moe_router_activation_func": "sigmoid",
        "linear_attn_config": {
            "kda_layers": [1, 2, 3],
            "full_attn_layers": [4],
            "head_dim": 128,
            "num_heads": 32,
            "short_conv_kernel_size": 4,
        },
    },
}

# These checkpoints have no tokenizer. Also, transformers saves Kimi's dense MLPs under the name of its experts.
_CONVERT = """
import sys
root = sys.argv.pop(1)
sys.path[:0] = [root, root + "/gguf-py"]
import conversion.base, convert_hf_to_gguf

prepare = conversion.base.TextModel.prepare_metadata

def without_tokenizer(self, **options):
    self.set_vocab = lambda: self.gguf_writer.add_tokenizer_model("none")
    prepare(self, **options)
    self.gguf_writer.add_vocab_size(self.hparams["vocab_size"])

conversion.base.TextModel.prepare_metadata = without_tokenizer
name_of = conversion.base.ModelBase.map_tensor_name
conversion.base.ModelBase.map_tensor_name = lambda self, name: name_of(self, name.replace("block_sparse_moe", "mlp"))
convert_hf_to_gguf.main()
"""


def compare(name: str, folder: Path, file: Path, repeats: int) -> None:
    ours = Specloom(folder)
    require_agreement(name, ours, file)
    workloads = {each: WORKLOADS[each] for each in ("prefill", "decode")}
    own = specloom_timer(ours)
    own(workloads)  # records the steps
    with llama_cpp(file, thread_count(), True, True) as flash, llama_cpp(file, thread_count(), True, False) as plain:
        turns = [[timer(workloads) for timer in (own, flash, plain)] for _ in range(repeats)]
    cells = []
    for workload in workloads:
        pairs = [(first[workload], max(other[workload] for other in others)) for first, *others in turns]
        rate, theirs = map(median, zip(*pairs, strict=True))
        cells.append(f"{rate:.1f} / {theirs:.1f} = {median(a / b for a, b in pairs):.2f}")
    print(f"| {name} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", type=Path, help="the folder that has convert_hf_to_gguf.py")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    print("| Case | Prefill | Decode |\n| --- | --- | --- |")
    for name, sizes in GEOMETRIES.items():
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch, "model")
            file = Path(scratch, "model.gguf")
            save_sizes(sizes, folder)
            command = [sys.executable, "-c", _CONVERT, arguments.source, folder, "--outtype", "bf16", "--outfile", file]
            done = subprocess.run(command, capture_output=True, text=True, check=False)
            if done.returncode:
                sys.exit(done.stderr[-2000:])
            compare(name, folder, file, arguments.repeats)


if __name__ == "__main__":
    main()
