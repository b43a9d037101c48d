"""Sends fuzzed tiny models through llama.cpp's converter and our export, and compares with transformers' logits.

    python benchmarks/gguf_proof.py reading gemma2 phi3     # its converter writes, and specloom reads
    python benchmarks/gguf_proof.py llama.cpp gemma2 phi3   # its converter writes, and llama.cpp runs
    python benchmarks/gguf_proof.py export gemma2 phi3      # specloom writes, and llama.cpp runs
    python benchmarks/gguf_proof.py reading,export --examples 4

With no types, it takes all that the converter can write. `export` judges only the configs that llama.cpp runs correctly
from its own converter's file. `make llama-cpp-source` downloads the converter, and llama-cpp-python runs the files.
"""

import argparse
import hashlib
import json
import os
import shutil
import sys
from collections import Counter, defaultdict
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from specloom.errors import SpecloomError
from specloom.parity import against
from specloom.parity.against.engines import NoLogits
from specloom.parity.against.folders import case_of
from specloom.parity.against.llama_cpp import Converter, Export, GgufReading, LlamaCpp
from specloom.parity.against.search import USUAL_TRIES, Search
from specloom.parity.fuzz.fuzzing import Fuzzer
from specloom.parity.reference import stock_reference
from specloom.registry.discovery import model_types

PROOFS = ("reading", "llama.cpp", "export")
SOURCE = Path(os.environ.get("SPECLOOM_LLAMA_CPP") or Path(sys.prefix, "llama.cpp"))
HARNESS = [Path(against.__file__).parent / name for name in ("published.py", "published.yaml", "children/convert.py")]


class CachedConverter:
    """Keeps each file and each refusal, so that a second run need not even start the converter."""

    name = Converter.name

    def __init__(self, cache, stack):
        self._cache = cache
        self._stack = stack
        cache.mkdir(parents=True, exist_ok=True)

    @cached_property
    def real(self):
        return self._stack.enter_context(closing(Converter(SOURCE)))

    def convert(self, folder, file):
        contents = [(folder / name).read_bytes() for name in ("config.json", "model.safetensors")]
        contents += [path.read_bytes() for path in HARNESS]
        kept = self._cache / hashlib.sha256(b"".join([bytes(SOURCE.resolve()), *contents])).hexdigest()
        if not kept.exists():
            try:
                self.real.convert(folder, file)
                result = file.read_bytes()
            except NoLogits as why:
                result = json.dumps([why.verdict, str(why).replace(f"{folder}/", "")]).encode()
            unfinished = kept.with_suffix(f".{os.getpid()}")
            unfinished.write_bytes(result)
            unfinished.replace(kept)
        result = kept.read_bytes()
        if not result.startswith(b"GGUF"):
            file.unlink(missing_ok=True)
            raise NoLogits(*json.loads(result))
        file.write_bytes(result)

    def close(self):
        """The stack ends the real one."""


class ExportSearch(Search):
    """Finds where llama.cpp is right with its converter's file, but not with ours."""

    def __init__(self, theirs, engine, suspects):
        super().__init__(theirs.space, engine, theirs.seed, suspects)
        self._theirs = theirs

    def outcome(self, case):
        theirs = self._theirs.outcome(case)
        if theirs is None or theirs.verdict:
            return theirs
        ours = super().outcome(case)
        if ours.rounded and not theirs.rounded:
            return replace(ours, verdict="differs", message="it is less precise than the converter's file")
        return ours

    def run(self, examples, tries):
        report = super().run(examples, tries)
        if not report.usual:  # the finding that is kept may be llama.cpp's, and hide ours
            theirs = self._theirs.run(1, tries)
            if not theirs.usual:  # our file may be right where the converter's is not
                return replace(Search(self.space, self.engine, self.seed).run(1, 1), findings=[])
            report.findings = self.replay(case_of(theirs.usual, self.seed)).findings
        cases = [(found, case_of(found.config, self.seed)) for found in report.findings]
        report.findings = [found for found, case in cases if not self._theirs.outcome(case).verdict]
        return report


def convertible(converter):
    classes = converter.real.classes()
    for model_type in model_types():
        try:
            name = GgufReading(converter).hints(model_type).get("class")
            if (name or stock_reference(model_type).model_class.__name__) in classes:
                yield model_type
        except SpecloomError:
            continue


def open_engines(proofs, converter, stack):
    engines = {"reading": GgufReading(converter)}
    if proofs != ["reading"]:
        engines["llama.cpp"] = stack.enter_context(closing(LlamaCpp(converter)))
    if "export" in proofs:
        engines["export"] = stack.enter_context(closing(LlamaCpp(Export({}))))
    return engines


def searches_of(model_type, engines, seed, suspects):
    space = Fuzzer.of(model_type).space
    searches = {proof: Search(space, engine, seed, suspects[proof]) for proof, engine in engines.items()}
    if "export" in engines:
        searches["export"] = ExportSearch(searches["llama.cpp"], engines["export"], suspects["export"])
    return searches


def keep(search, report, prefix):
    configs = {"usual": report.usual} | {str(n): found.config for n, found in enumerate(report.findings, 1)}
    for name, config in configs.items():
        if config:
            shutil.rmtree(f"{prefix}-{name}", ignore_errors=True)
            search.reproduce(case_of(config, search.seed), Path(f"{prefix}-{name}"))


def show(proof, report):
    if proof == "export" and not report.usual and not report.findings:
        print(f"{report.model_type} export: not judged, since llama.cpp is wrong with its converter's file too")
        return
    print(f"{report.model_type} {proof}: {report.agreed} agreed", flush=True)
    for found in report.findings:
        print(f"  {found.lines()[0]}", flush=True)


def parse():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("proofs", type=lambda text: text.split(","), help=f"some of {','.join(PROOFS)}")
    parser.add_argument("types", nargs="*")
    parser.add_argument("--examples", type=int, default=1, help="for each type; the first has no unusual option")
    parser.add_argument("--tries", type=int, default=USUAL_TRIES, help="configs to try for that first example")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cache", type=Path, default=Path("build/gguf-proof"), help="for the converter's files")
    parser.add_argument("--keep", type=Path, help="write the first example and each finding under this folder")
    parser.add_argument("--results", type=Path, help="add a line of JSON for each report, and skip those that have one")
    options = parser.parse_intermixed_args()
    if not set(options.proofs) <= set(PROOFS):
        parser.error(f"the proofs are {', '.join(PROOFS)}")
    return options


def main():
    options = parse()
    results = options.results
    reports = [json.loads(line) for line in results.read_text().splitlines()] if results and results.exists() else []
    done = {(report["proof"], report["model_type"]) for report in reports}
    suspects = defaultdict(lambda: Counter(["hidden_act"]))
    with ExitStack() as stack:
        converter = CachedConverter(options.cache, stack)
        engines = open_engines(options.proofs, converter, stack)
        for model_type in options.types or convertible(converter):
            proofs = [proof for proof in options.proofs if (proof, model_type) not in done]
            try:
                searches = searches_of(model_type, engines, options.seed, suspects) if proofs else {}
                for proof in proofs:
                    report = searches[proof].run(options.examples, options.tries)
                    show(proof, report)
                    reports.append({"proof": proof, **report.to_dict()})
                    if results:
                        with results.open("a") as file:
                            print(json.dumps(reports[-1]), file=file)
                    if options.keep:
                        keep(searches[proof], report, options.keep / f"{model_type}-{proof}")
            except SpecloomError as error:
                print(f"{model_type}: not compared: {error}", flush=True)
    for proof in options.proofs:
        judged = [report for report in reports if report["proof"] == proof and (report["usual"] or report["findings"])]
        agreeing = sum(report["agreed"] > 0 for report in judged)
        print(f"{proof}: {agreeing} of {len(judged)} types have examples that agree.")


if __name__ == "__main__":
    main()
