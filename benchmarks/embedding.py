"""Texts of mixed lengths to vectors: specloom, sentence-transformers and ONNX Runtime, all in float32.

It needs the packages sentence-transformers and onnxruntime. The two peers sort the texts by length and pad each batch.
"""

import argparse
import random
import statistics
import time

import onnxruntime
import torch
from huggingface_hub import hf_hub_download
from sentence_transformers import SentenceTransformer

import specloom

WORDS = "the cat river under seven bright machine walks north paper quietly and of market winter small".split()  # noqa: SIM905
BATCH = 32


def texts_of(count: int) -> list[str]:
    draw = random.Random(0)
    lengths = (min(250, 3 + int(draw.lognormvariate(3.3, 0.9))) for _ in range(count))
    return [" ".join(draw.choices(WORDS, k=length)) for length in lengths]


def with_onnx(session: onnxruntime.InferenceSession, peer: SentenceTransformer, texts: list[str]) -> torch.Tensor:
    """For a model that takes the mean and normalises it."""
    order = torch.tensor([len(text) for text in texts]).argsort()
    vectors = []
    for places in order.split(BATCH):
        inputs = peer.tokenizer([texts[place] for place in places], padding=True, return_tensors="pt")
        hidden = session.run(None, {own.name: inputs[own.name].numpy() for own in session.get_inputs()})[0]
        vectors.append((torch.from_numpy(hidden) * inputs["attention_mask"][..., None]).sum(1))
    return torch.nn.functional.normalize(torch.cat(vectors))[order.argsort()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--onnx", default="Xenova/all-MiniLM-L6-v2", help="a hub model with onnx/model.onnx")
    parser.add_argument("--texts", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    texts = texts_of(options.texts)
    model = specloom.load(options.model, "float32", "cpu")
    peer = SentenceTransformer(options.model, device="cpu").float()
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(hf_hub_download(options.onnx, "onnx/model.onnx"), settings)
    sides = {
        "sentence-transformers": lambda: peer.encode(texts, batch_size=BATCH, convert_to_tensor=True),
        "ONNX Runtime": lambda: with_onnx(session, peer, texts),
        "specloom": lambda: model.embed(texts),
    }
    vectors = {name: run() for name, run in sides.items()}
    seconds: dict[str, list[float]] = {name: [] for name in sides}
    for name in [*sides] * options.rounds:
        time.sleep(0.2)  # the last side's threads stop spinning
        start = time.perf_counter()
        sides[name]()
        seconds[name].append(time.perf_counter() - start)
    print("| Engine | Texts a second | Largest difference |\n| --- | --- | --- |")
    for name, own in seconds.items():
        difference = (vectors[name] - vectors["sentence-transformers"]).abs().max()
        print(f"| {name} | {len(texts) / statistics.median(own):.1f} | {difference:.0e} |")


if __name__ == "__main__":
    main()
