"""Fixtures for every folder of tests."""

import shutil
from dataclasses import dataclass

import pytest

import specloom
from specloom.cli.main import main
from specloom.engine.load import filling
from specloom.engine.sampling.masks import mask_from
from specloom.engine.sampling.sampler import Sampler
from specloom.kernels.cpu import instruction_sets
from specloom.registry import discovery
from support import tiny
from support.hub import hub as hub


@pytest.fixture(autouse=True)
def _only_shipped_specs(monkeypatch):
    monkeypatch.delenv("SPECLOOM_SPECS", raising=False)
    monkeypatch.setattr(discovery, "registered", [])


@pytest.fixture(params=["reference", "cpu"])
def backend(request):
    if request.param == "cpu" and not instruction_sets():
        pytest.skip("the native kernels were not built")
    return request.param


@pytest.fixture(scope="session")
def _llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    tiny.tokenizer().save_pretrained(folder)
    return folder, tiny.saved(folder)


@pytest.fixture
def llama_folder(_llama, tmp_path):
    """A checkpoint with a tokenizer, which the test may damage."""
    return shutil.copytree(_llama[0], tmp_path / "model")


@pytest.fixture(scope="session")
def llama_reference(_llama):
    return _llama[1]


@pytest.fixture(scope="session")
def llama(_llama):
    return specloom.load(_llama[0], device="cpu")


@pytest.fixture
def force(monkeypatch):
    """force(tokens) makes every request answer with them."""

    def install(tokens):
        scripts = {}
        monkeypatch.setattr(Sampler, "accept", lambda self, *_: next(scripts.setdefault(self, iter(tokens))))

    return install


@pytest.fixture
def prefer(monkeypatch):
    """prefer(tokens) makes every request answer with them for as long as its grammar lets it."""

    def install(tokens):
        scripts, next_draw = {}, Sampler.next_draw

        def preferring(self, row, width, mask):
            token = next(scripts.setdefault(self, iter(tokens)), None)
            if token is not None and (mask is None or int(mask[token // 32]) >> token % 32 & 1):
                mask = mask_from((1 << token).to_bytes(token // 8 + 1, "little"), width)
            else:
                scripts[self] = iter(())
            return next_draw(self, row, width, mask)

        monkeypatch.setattr(Sampler, "next_draw", preferring)

    return install


@dataclass
class Outcome:
    status: int
    out: str
    err: str


@pytest.fixture
def cli(capsys):
    """Runs the command in this process. What would be a traceback fails the test."""

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            main([str(argument) for argument in arguments])
        return Outcome(ended.value.code, *capsys.readouterr())

    return run


@pytest.fixture
def refused(cli, monkeypatch):
    """refused(*arguments) is the message of a command that must exit with 2 before it reads a weight."""

    def run(*arguments):
        with monkeypatch.context() as patch:
            patch.setattr(filling, "transfer", lambda *_: pytest.fail("weights were read before the refusal"))
            outcome = cli(*arguments)
        assert (outcome.status, outcome.out) == (2, ""), outcome.err
        assert outcome.err.startswith("error: "), outcome.err
        return outcome.err

    return run
