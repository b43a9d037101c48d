"""specloom bench --profile"""

import json

import pytest

from specloom.engine.model import loaded_of
from specloom.kernels.cpu import ceilings


@pytest.fixture(autouse=True)
def _small_probe(monkeypatch):
    monkeypatch.setattr(ceilings, "READ_BYTES", 2**20)


def test_a_profile_accounts_for_every_product(cli, llama_folder, llama, backend):
    flags = ["--profile", "--input-len", 20, "--output-len", 3, "--concurrency", "1,3", "--repeats", 1]
    done = cli("bench", llama_folder, *flags, "--device", "cpu", "--backend", backend, "--json")
    assert done.status == 0, done.err
    report = json.loads(done.out)
    assert list(report["steps"]) == ["prefill", "decode of 1", "decode of 3"]
    assert (report["ceilings"] is None) == (backend == "reference")
    threads = [census["threads"] for census in report["censuses"]["prefill"]]
    assert threads == ([] if backend == "reference" else [16, 64])
    weights = sum(p.numel for p in loaded_of(llama).stacks[0].weights.parameters if p.columns and p.role != "embedding")
    for sequences in (1, 3):
        rows = {row["operation"]: row for row in report["steps"][f"decode of {sequences}"]}
        linear = rows["Linear float32"]
        assert sum(row["share"] for row in rows.values()) == pytest.approx(1)
        assert linear["flops"] * linear["milliseconds"] / 1000 == pytest.approx(2 * sequences * weights)
        assert linear["bytes_per_second"] * linear["milliseconds"] / 1000 == pytest.approx(4 * weights)


def test_a_profile_names_the_storage_of_the_weights(cli, llama_folder):
    done = cli("bench", llama_folder, "--profile", "--input-len", 5, "--repeats", 1, "--quantize", "fp8")
    assert done.status == 0, done.err
    assert "decode of 1:" in done.out and "Linear e4m3/row" in done.out and "Attend" in done.out
