"""Changes each option of each type in turn, and prints what llama.cpp makes of it, as the table of docs/llama-cpp.md.

    python benchmarks/llama_cpp_keys.py [TYPE ...] --results build/llama-cpp-keys.jsonl

The files come from llama.cpp's converter. specloom must read, and export, the usual config and the one that has all the
changes for which llama.cpp agrees. gguf_proof.py goes further, with random sizes and mixtures of options.
"""

import argparse
import json
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path

from gguf_proof import PROOFS, CachedConverter, convertible, open_engines

from specloom.parity.against.folders import case_of
from specloom.parity.against.search import Search
from specloom.parity.against.variants import is_option, usual_configs
from specloom.parity.configs.space import Unusable
from specloom.parity.fuzz.fuzzing import Fuzzer, one_thread
from specloom.parity.reference import quietly

ROPE = {
    "rope_theta": {"rope_theta": 500.0},
    "yarn": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64},
}
COLUMNS = {"lost": "Lost in the file", "differs": "Computed otherwise", "error": "Stops with an error"}


class Scan:
    def __init__(self, model_type, engines):
        self.space = Fuzzer.of(model_type).space
        self.searches = {proof: Search(self.space, engine) for proof, engine in engines.items()}
        candidates = usual_configs(self.space, self.searches["reading"].hints)
        self.usual = next(candidates)
        for _ in range(3):  # the first sizes may not suit the reference, or llama.cpp
            outcome = self.outcome("llama.cpp", {})
            if outcome and outcome.verdict in (None, "differs"):
                break
            self.usual = next(candidates)

    def config(self, options):
        changes = {key: value for key, value in options.items() if key not in ROPE}
        for name in options.keys() & ROPE:
            base = changes.get("rope_parameters") or self.usual.values.get("rope_parameters")
            changes["rope_parameters"] = (base if isinstance(base, dict) else {}) | ROPE[name]
        return self.usual.config(changes)

    def outcome(self, proof, options):
        with suppress(Unusable):
            return self.searches[proof].outcome(case_of(self.config(options), 0))

    def agrees(self, proof, options):
        outcome = self.outcome(proof, options)
        return bool(outcome) and not outcome.verdict

    def options(self):
        """One other value for each key that the spec reads, but for sizes."""
        values = self.space.blueprint(self.config({})).scope.values
        found = dict.fromkeys(ROPE, True) if "rope_parameters" in values else {}
        for key, domain in self.space.domains.items():
            wanted = is_option(self.space, key) or "window" in key or "$" in str(self.usual.values.get(key))
            if wanted and domain.role == "read" and key in values and key not in self.usual.always:
                found |= self._first_usable(key, other_values(domain, values[key]))
        return found

    def _first_usable(self, key, values):
        for value in values:
            with suppress(Unusable):
                if self.config({key: value}) != self.config({}):
                    return {key: value}
        return {}

    def verdict(self, key, value):
        outcome = self.outcome("llama.cpp", {key: value})
        if not outcome or not outcome.verdict:
            return "agrees" if outcome else "untried"
        if outcome.verdict != "differs":
            return "error"
        if outcome.file == self.outcome("llama.cpp", {}).file:
            return "lost"
        return "lost" if self.outcome("reading", {key: value}).verdict == "differs" else "differs"

    def run(self, faults, with_keys):
        """`faults` counts, by key, the types that failed less those that agreed. The safer keys are tried together."""
        usual = {proof: self.outcome(proof, {}) for proof in PROOFS}
        result = {"usual": {proof: vars(outcome) | {"file": None} for proof, outcome in usual.items()}, "keys": {}}
        if usual["llama.cpp"].verdict or not with_keys:
            return result
        options = self.options()
        safe = {key: value for key, value in options.items() if faults[key] < 0}
        together = safe if self.agrees("llama.cpp", safe) else {}
        for key, value in options.items():
            verdict = "agrees" if key in together else self.verdict(key, value)
            faults[key] += -1 if verdict == "agrees" else 2
            message = self.outcome("llama.cpp", {key: value}).message if verdict in COLUMNS else ""
            result["keys"][key] = {"value": value, "verdict": verdict, "message": message}
        agreeing = {key: options[key] for key, found in result["keys"].items() if found["verdict"] == "agrees"}
        if not self.agrees("llama.cpp", agreeing):
            agreeing = together
        result["changed"] = {proof: vars(self.outcome(proof, agreeing)) | {"file": None} for proof in PROOFS}
        return result


def other_values(domain, current):
    values = [value for value in domain.values if value != current]
    if domain.form == "layers" and not values:
        return [[0], [1]]
    if domain.form == "per_layer" and values and not isinstance(values[0], list):
        return [pair for pair in (values[:2], values[1::-1]) if pair != list(current or ())[:2]]
    if all(type(value) is float for value in (current, *values)):
        return sorted(values, key=lambda value: -abs(value - current))
    return [value for value in values if value not in ("swish", "gelu_new", "gelu_fast", "gelu_pytorch_tanh", "gelu")]


def table(results):
    yield f"| Type | Usual config | Options that agree | {' | '.join(COLUMNS.values())} |"
    yield "| --- " * (3 + len(COLUMNS)) + "|"
    for model_type, result in sorted(results.items()):
        usual = result["usual"]["llama.cpp"]
        keys = {kind: [key for key, found in result["keys"].items() if found["verdict"] == kind] for kind in COLUMNS}
        agreeing = sum(found["verdict"] == "agrees" for found in result["keys"].values())
        cells = [
            model_type,
            f"**{usual['verdict']}**" if usual["verdict"] else "16 bits" if usual["rounded"] else "exact",
        ]
        cells.append(f"{agreeing} of {agreeing + sum(map(len, keys.values()))}" if result["keys"] else "")
        cells += [", ".join(f"`{key}`" for key in names) for names in keys.values()]
        yield f"| {' | '.join(cells)} |"


def our_faults(model_type, result):
    for stage in ("usual", "changed"):
        outcomes = result.get(stage, {})
        for proof in ("reading", "export"):
            if outcomes and outcomes[proof]["verdict"] and not outcomes["llama.cpp"]["verdict"]:
                ours = outcomes[proof]
                yield f"{model_type}: {proof} of the {stage} config {ours['verdict']}: {ours['message']}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("types", nargs="*")
    parser.add_argument("--cache", type=Path, default=Path("build/gguf-proof"), help="for the converter's files")
    parser.add_argument("--results", type=Path, required=True, help="gets a line of JSON for each type that has none")
    options = parser.parse_args()
    options.results.parent.mkdir(parents=True, exist_ok=True)
    options.results.touch()
    results = dict(map(json.loads, options.results.read_text().splitlines()))
    faults = Counter()
    with ExitStack() as stack, quietly(), one_thread():
        converter = CachedConverter(options.cache, stack)
        engines = open_engines(PROOFS, converter, stack)
        scanned = set()
        for model_type in options.types or convertible(converter):
            if model_type not in results:
                scan = Scan(model_type, engines)
                results[model_type] = scan.run(faults, with_keys=scan.space.spec.path not in scanned)
                scanned.add(scan.space.spec.path)
                with options.results.open("a") as file:
                    print(json.dumps([model_type, results[model_type]]), file=file)
    print(engines["llama.cpp"].name, "", *table(results), "", sep="\n")
    for proof in PROOFS:
        agreeing = sum(not result["usual"][proof]["verdict"] for result in results.values())
        print(f"{proof}: the usual config agrees for {agreeing} of {len(results)} types.")
    for model_type, result in results.items():
        for fault in our_faults(model_type, result):
            print(fault)


if __name__ == "__main__":
    main()
