"""`specloom serve` under many streaming clients, a fifth of whom leave halfway, against generate_batch.

The server is a process of its own. It takes turns with the same model in this one, on the same prompts and lengths.
Neither has a prefix cache, which would keep memory on purpose and spare later rounds their prefill.
"""

import argparse
import asyncio
import json
import os
import random
import statistics
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import torch
from prometheus_client.parser import text_string_to_metric_families

import specloom
from specloom.engine.jobs import Completion
from specloom.engine.model import engine_of, inputs_of

WORDS = ["river", "engine", "winter", "market", "garden", "letter", "bridge", "doctor", "island", "music", "forest"]
NEAR_TIE = 1e-3  # between log-probabilities: sums depend on the batch, so the choice may then go either way
RSS_SLACK = 0.02  # of the level


class Client(asyncio.Protocol):
    """A bare socket: it stays out of the cores' way. With `enough`, it leaves once it has so many characters."""

    def __init__(self, body: bytes, enough: int | None) -> None:
        self._body = body
        self._enough = enough
        self._rest = b""
        self.text = ""
        self.complete = False
        self.closed = asyncio.get_running_loop().create_future()

    def connection_made(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        head = "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\nContent-Length: "
        transport.write(f"{head}{len(self._body)}\r\n\r\n".encode() + self._body)

    def data_received(self, data: bytes) -> None:
        self._rest += data
        if self._enough is not None:
            self._parse()
            if len(self.text) >= self._enough:
                self._transport.abort()

    def connection_lost(self, error: Exception | None) -> None:
        self._parse()
        self.closed.set_result(None)

    def _parse(self) -> None:
        *lines, self._rest = self._rest.split(b"\n")  # the server never cuts an event in two
        for line in lines:
            if line.startswith(b"data: {"):
                for choice in json.loads(line[6:]).get("choices", ()):
                    self.text += choice["text"]
                    self.complete = choice["finish_reason"] == "length"


@contextmanager
def server(arguments: argparse.Namespace) -> Iterator[tuple[psutil.Process, int]]:
    flags = ["--port", "0", "--dtype", arguments.dtype, "--device", arguments.device, "--no-prefix-cache"]
    variables = {name: value for name, value in os.environ.items() if name != "SPECLOOM_API_KEY"}
    variables["OMP_NUM_THREADS"] = str(arguments.threads)
    command = [sys.executable, "-m", "specloom", "serve", arguments.model, *flags]
    with subprocess.Popen(command, env=variables, stderr=subprocess.PIPE, text=True) as process:
        try:
            for line in process.stderr:
                if line.startswith("Serving "):
                    break
                print(line, end="", file=sys.stderr)
            else:
                sys.exit("The server did not start.")
            yield psutil.Process(process.pid), int(line.rpartition(":")[2].partition("/")[0])
        finally:
            process.terminate()
            print(process.communicate()[1], end="", file=sys.stderr)


def held(port: int) -> dict[str, int]:
    """What the server still holds for requests."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://127.0.0.1:{port}/metrics") as response:
        families = text_string_to_metric_families(response.read().decode())
    return {
        sample.name.removeprefix("specloom_"): int(sample.value)
        for family in families
        for sample in family.samples
        if sample.labels.get("state") == "used" or sample.name.endswith(("_running", "_waiting", "_used"))
    }


def in_batch(model: specloom.Model, prompts: list[str], lengths: list[int]) -> list[Completion]:
    """What generate_batch does, but with a length for each prompt: it has no work past where a client leaves."""
    options = [inputs_of(model).options({"max_new_tokens": n, "temperature": 0, "ignore_eos": True}) for n in lengths]
    jobs = [inputs_of(model).generation(prompt, chosen) for prompt, chosen in zip(prompts, options, strict=True)]
    engine_of(model).run(jobs)
    return [Completion.of(job.pieces) for job in jobs]


async def over_http(port: int, prompts: list[str], tokens: int, enough: list[int | None]) -> list[Client]:
    async def ask(prompt: str, characters: int | None) -> Client:
        body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True, "stream": True}
        client = Client(json.dumps(body).encode(), characters)
        await asyncio.get_running_loop().create_connection(lambda: client, "127.0.0.1", port)
        await client.closed
        return client

    return await asyncio.gather(*map(ask, prompts, enough))


def verdict(model: specloom.Model, prompt: str, expected: Completion, client: Client, leaves: bool) -> str:
    text = expected.text.rstrip("\ufffd") if leaves else expected.text
    if client.text.startswith(text) if leaves else (client.text == text and client.complete):
        return "right"
    if text.startswith(client.text) or not (leaves or client.complete):
        return "lost"
    ids = model.tokenizer.encode(prompt)
    agreed = ""
    for piece in model.stream(ids, len(expected.token_ids), 0, ignore_eos=True, logprobs=2):
        best, second = piece.logprobs[0].top.values()
        agreed += piece.text
        if not (client.text.startswith(agreed) and text.startswith(agreed)):
            return "near tie" if best - second < NEAR_TIE else "wrong"
    return "wrong"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="float32", help="16-bit sums differ with the batch, and so would answers")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--tokens", type=int, default=48, help="in a whole answer")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    draw = random.Random(0)
    prompts = [f"A story of the {' and the '.join(draw.sample(WORDS, 3))}:" for _ in range(arguments.clients)]
    leaving = [index % 5 == 2 for index in range(arguments.clients)]
    lengths = [arguments.tokens // 2 if leaves else arguments.tokens for leaves in leaving]
    model = specloom.load(arguments.model, arguments.dtype, arguments.device, prefix_cache=False)
    print(f"{arguments.model} in {arguments.dtype}, {model.backend} backend, {arguments.threads} threads", flush=True)
    ratios = []
    verdicts = []
    resident = []
    left = {}
    with server(arguments) as (process, port):
        in_batch(model, prompts, [2] * len(prompts))  # each side records its steps and touches its workspace
        asyncio.run(over_http(port, prompts, 2, [None] * len(prompts)))
        idle = process.memory_info().rss
        for _ in range(arguments.repeats):
            start = time.perf_counter()
            expected = in_batch(model, prompts, lengths)
            enough = [len(done.text) if leaves else None for done, leaves in zip(expected, leaving, strict=True)]
            middle = time.perf_counter()
            clients = asyncio.run(over_http(port, prompts, arguments.tokens, enough))
            ours = sum(lengths) / (time.perf_counter() - middle)
            theirs = sum(lengths) / (middle - start)
            ratios.append(ours / theirs)
            verdicts += [verdict(model, *each) for each in zip(prompts, expected, clients, leaving, strict=True)]
            left |= {name: count for name, count in held(port).items() if count}
            resident.append(process.memory_info().rss)
            print(f"Tokens a second: served {ours:.1f}, generate_batch {theirs:.1f}", flush=True)
    counts = {kind: verdicts.count(kind) for kind in ("right", "near tie", "wrong", "lost")}
    print(f"Throughput: {statistics.median(ratios):.2f} of generate_batch ({min(ratios):.2f} to {max(ratios):.2f})")
    print(f"{arguments.clients} clients, {sum(leaving)} leaving:", ", ".join(f"{n} {k}" for k, n in counts.items()))
    print(f"Pages, slots and queue still held after a round: {left or 'none'}")
    before, *after = (f"{size / 2**20:,.1f}" for size in (idle, *resident))
    print(f"Resident MiB: {before} before; after each round {', '.join(after)}")
    # Pages count as resident from when they are first used, so the first round sets the level.
    sys.exit(bool(counts["wrong"] or counts["lost"] or left or resident[-1] > resident[0] * (1 + RSS_SLACK)))


if __name__ == "__main__":
    main()
