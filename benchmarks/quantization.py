"""The KL divergence and size of each plan, beside llama.cpp's files of the same model, all run in this engine.

python benchmarks/quantization.py --gguf model-Q8_0.gguf model-Q4_0.gguf
python benchmarks/quantization.py --llama-cpp ~/llama.cpp      # makes those two with its converter and quantiser
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import specloom
from specloom.engine.model import loaded_of
from specloom.parity.compare.loss import WINDOW, Baseline, windows_of
from specloom.tools.convert.conversion import convert
from specloom.weights.readers.checkpoint import Checkpoint

PEERS = {"int8": "Q8_0", "int4": "Q4_0"}


def llama_cpp_files(checkout, model, folder):
    checkpoint = Checkpoint(model)
    whole = folder / "F16.gguf"
    checkpoint.open()  # fetches the weights
    converter = [sys.executable, checkout / "convert_hf_to_gguf.py", checkpoint.folder, "--outtype", "f16"]
    subprocess.run([*converter, "--outfile", whole], check=True, capture_output=True)
    quantiser = shutil.which("llama-quantize") or checkout / "build" / "bin" / "llama-quantize"
    for kind in PEERS.values():
        subprocess.run([quantiser, whole, folder / f"{kind}.gguf", kind], check=True, capture_output=True)
    return [folder / f"{kind}.gguf" for kind in PEERS.values()]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--plans", nargs="+", default=["int8", "int4", "fp8", "nvfp4"])
    parser.add_argument("--gguf", nargs="+", type=Path, default=[], help="files whose names hold their type")
    parser.add_argument("--llama-cpp", type=Path, help="a built checkout")
    parser.add_argument("--text", type=Path, help="in place of the text of specloom check")
    parser.add_argument("--dtype", default="float32", help="of the quantised models; 16 bits round activations too")
    arguments = parser.parse_args()

    options = {"device": "cpu", "max_context": WINDOW, "prefix_cache": False}
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile() as logits:
        with specloom.load(arguments.model, dtype="float32", **options) as model:
            text = arguments.text and arguments.text.read_text()
            windows = windows_of(text, model.tokenizer, len(model.tokenizer), WINDOW)
            baseline = Baseline(model, windows, logits)

        def row(name, source, file_bytes, peer=None):
            with specloom.load(source, dtype=arguments.dtype, **options) as model:
                loss = baseline.loss(model)
                held = loaded_of(model).stacks[0].weights.nbytes(model.dtype)
            ratios = f"{loss.kl_divergence / peer[0]:.3f} | {held / peer[1]:.3f}" if peer else " | "
            figures = f"{held:,} | {file_bytes:,} | {loss.kl_divergence:.5f} | {loss.top1_agreement:.1%}"
            print(f"| {name} | {figures} | {ratios} |", flush=True)
            return loss.kl_divergence, held

        print(f"{arguments.model} in {arguments.dtype}, {sum(map(len, windows)):,} tokens\n")
        print("| Weights | In memory | File | KL | Top-1 | KL to peer | Bytes to peer |\n" + "| --- " * 7 + "|")
        files = arguments.gguf
        if arguments.llama_cpp:
            files += llama_cpp_files(arguments.llama_cpp, arguments.model, Path(scratch))
        peers = {path.name: row(path.name, path, path.stat().st_size) for path in files}
        source = Checkpoint(arguments.model).folder
        for plan in arguments.plans:
            peer = next((peers[name] for name in peers if plan in PEERS and PEERS[plan] in name.upper()), None)
            row(plan, target := f"{scratch}/converted", convert(str(source), target, plan).file_bytes, peer)
            shutil.rmtree(target)


if __name__ == "__main__":
    main()
