"""Sends fuzzed tiny models through llama.cpp's converter, and compares the files' logits with transformers'.

    python benchmarks/gguf_proof.py reading gemma2 phi3     # specloom reads the files
    python benchmarks/gguf_proof.py llama.cpp gemma2 phi3   # llama.cpp runs them

SPECLOOM_LLAMA_CPP names llama.cpp's source. With no types, it takes all that the converter can write.
"""

import argparse
import json
import os
from contextlib import closing
from pathlib import Path

from specloom.errors import SpecloomError
from specloom.parity.against.judging import case_of, judge, write_example
from specloom.parity.against.llama_cpp import Converter, GgufReading, LlamaCpp
from specloom.parity.against.search import USUAL_TRIES, Search
from specloom.parity.fuzz.fuzzing import Fuzzer
from specloom.parity.reference import quietly, stock_reference
from specloom.registry.discovery import model_types

ENGINES = {"reading": GgufReading, "llama.cpp": LlamaCpp}


def convertible(engine):
    classes = engine.writer.classes()
    for model_type in model_types():
        try:
            name = engine.hints(model_type).get("class") or stock_reference(model_type).model_class.__name__
        except SpecloomError:
            continue
        if name in classes:
            yield model_type


def keep(search, config, folder):
    folder.mkdir(parents=True, exist_ok=True)
    with quietly():
        judge(
            search.engine, *write_example(search.space, case_of(config, search.seed), folder, search.hints.get("class"))
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("proof", choices=ENGINES)
    parser.add_argument("types", nargs="*")
    parser.add_argument("--examples", type=int, default=4, help="for each type; the first has no unusual option")
    parser.add_argument("--tries", type=int, default=USUAL_TRIES, help="sizes to try for that first example")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--keep", type=Path, help="write the first example and each finding under this folder")
    parser.add_argument("--results", type=Path, help="add a line of JSON for each type, and skip those that have one")
    options = parser.parse_args()
    results = options.results
    reports = [json.loads(line) for line in results.read_text().splitlines()] if results and results.exists() else []
    done = {report["model_type"] for report in reports}
    with closing(ENGINES[options.proof](Converter(Path(os.environ["SPECLOOM_LLAMA_CPP"])))) as engine:
        for model_type in options.types or convertible(engine):
            if model_type in done:
                continue
            try:
                search = Search(Fuzzer.of(model_type).space, engine, options.seed)
                report = search.run(options.examples, options.tries)
            except SpecloomError as error:
                print(f"{model_type}: not compared: {error}", flush=True)
                continue
            print(report, flush=True)
            reports.append(report.to_dict())
            if results:
                with results.open("a") as file:
                    print(json.dumps(reports[-1]), file=file)
            configs = {"usual": report.usual} | {str(n): found.config for n, found in enumerate(report.findings, 1)}
            for name, config in configs.items():
                if options.keep and config:
                    keep(search, config, options.keep / f"{model_type}-{name}")
    print(f"{sum(report['agreed'] > 0 for report in reports)} of {len(reports)} types have examples that agree.")


if __name__ == "__main__":
    main()
