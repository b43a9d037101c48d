"""`specloom serve` against llama.cpp's server, under 16 streaming clients with mixed lengths.

    python benchmarks/versus_server.py FILE.gguf PROGRAMS

PROGRAMS is the folder of llama-server, and the file must have a tokenizer. Each server is a process of its own on a
loopback port. They take turns on the same random prompts, with the sampling that chat models usually ask for.
"""

import argparse
import asyncio
import random
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from statistics import mean, median

import httpx

from specloom.kernels.cpu.threads import thread_count

CLIENTS = 16
PROMPTS = (16, 256)  # tokens, the fewest and the most
ANSWERS = (16, 128)
SAMPLING = {"temperature": 0.7, "top_k": 20, "top_p": 0.95}

Request = tuple[list[int], int]  # a prompt, and the length of its answer


@contextmanager
def serving(command: list[str | Path]) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    command = [*command, "--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            while not is_ready(url):
                if process.poll() is not None:
                    sys.exit(f"{command[0]} exited with {process.returncode}.")
                time.sleep(0.2)
            yield url
        finally:
            process.terminate()


def is_ready(url: str) -> bool:
    with suppress(httpx.TransportError):
        return httpx.get(f"{url}/health", trust_env=False).is_success
    return False


async def turn(url: str, clients: list[list[Request]]) -> tuple[float, float, float]:
    """New tokens a second, and the mean and the longest wait for a first token."""
    waits = []

    async def ask(http: httpx.AsyncClient, prompt: list[int], count: int) -> None:
        body = {"prompt": prompt, "max_tokens": count, "ignore_eos": True, "stream": True, **SAMPLING}
        start = time.perf_counter()
        async with http.stream("POST", f"{url}/v1/completions", json=body) as response:
            response.raise_for_status()
            events = [(time.perf_counter(), line) async for line in response.aiter_lines() if line.startswith("data")]
        if not any('"length"' in line for _, line in events):
            raise RuntimeError(f"{url} ended an answer early: {events[-1][1]}")
        waits.append(events[0][0] - start)

    async def client(http: httpx.AsyncClient, requests: list[Request]) -> None:
        for request in requests:
            await ask(http, *request)

    async with httpx.AsyncClient(timeout=None, trust_env=False) as http:
        start = time.perf_counter()
        await asyncio.gather(*(client(http, requests) for requests in clients))
        seconds = time.perf_counter() - start
    return sum(count for requests in clients for _, count in requests) / seconds, mean(waits), max(waits)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("programs", type=Path)
    parser.add_argument("--requests", type=int, default=2, help="from each client, one after another")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    slots = ["-np", str(CLIENTS), "-c", str(CLIENTS * 512), "-t", str(thread_count()), "--offline"]
    commands = {
        "specloom": [sys.executable, "-m", "specloom", "serve", arguments.file],
        "llama.cpp": [arguments.programs / "llama-server", "-m", arguments.file, *slots],
    }
    draw = random.Random(0)

    def request() -> Request:
        return draw.choices(range(1000, 10_000), k=draw.randint(*PROMPTS)), draw.randint(*ANSWERS)

    results = {name: [] for name in commands}
    with ExitStack() as stack:
        urls = {name: stack.enter_context(serving(command)) for name, command in commands.items()}
        for url in urls.values():
            asyncio.run(turn(url, [[([1000 + client], 2)] for client in range(CLIENTS)]))  # warms up
        for _ in range(arguments.repeats):
            clients = [[request() for _ in range(arguments.requests)] for _ in range(CLIENTS)]
            for name, url in urls.items():
                results[name].append(asyncio.run(turn(url, clients)))
    print("| | specloom | llama.cpp | Ratio |\n| --- | --- | --- | --- |")
    for index, label in enumerate(("New tokens a second", "Mean seconds to a first token", "The longest of those")):
        ours, theirs = ([each[index] for each in turns] for turns in results.values())
        ratio = median(a / b for a, b in zip(ours, theirs, strict=True))
        print(f"| {label} | {median(ours):.1f} | {median(theirs):.1f} | {ratio:.2f} |")


if __name__ == "__main__":
    main()
