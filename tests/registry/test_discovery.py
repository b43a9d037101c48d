import sys

import pytest

import specloom
from specloom import SpecloomError
from specloom.engine.load.opening import config_source
from specloom.registry import discovery
from specloom.registry.spec import load_spec
from support import tiny


def relative(path, model_type="mine", extends="qwen3", body=""):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"spec_version: 1\nmodel_type: {model_type}\nextends: {extends}\n{body}")
    return path


@pytest.fixture
def install(tmp_path, monkeypatch):
    """install(package) declares the package's folder in the entry-point group."""

    def declare(package):
        info = tmp_path / f"{package}-1.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 1\n")
        (info / "entry_points.txt").write_text(f"[specloom.specs]\n{package} = {package}\n")
        monkeypatch.syspath_prepend(tmp_path)
        discovery._packaged.cache_clear()

    yield declare
    discovery._packaged.cache_clear()


def test_each_level_beats_those_below_it(tmp_path, llama_folder, monkeypatch, install):
    def chosen(spec=None):
        return config_source(llama_folder).blueprint(spec, None).spec.path

    assert chosen() == discovery.SHIPPED / "llama.yaml"
    names = ("packaged", "variable", "registered", "given")
    packaged, variable, registered, given = (relative(tmp_path / name / "a.yaml", "llama") for name in names)
    install("packaged")
    assert chosen() == packaged and "packaged" not in sys.modules
    monkeypatch.setenv("SPECLOOM_SPECS", f"{tmp_path / 'absent'}::{variable.parent}")
    assert chosen() == variable
    specloom.register(registered)
    assert chosen() == registered
    local = relative(llama_folder / "specloom.yaml", "llama")
    assert chosen() == local
    assert chosen(given) == chosen(str(given)) == given
    assert chosen("qwen3") == discovery.SHIPPED / "qwen3.yaml"


def test_two_at_one_level_are_an_error(tmp_path, monkeypatch):
    first, second = relative(tmp_path / "a.yaml"), relative(tmp_path / "b.yml")
    specloom.register(first)
    specloom.register(first)
    with pytest.raises(SpecloomError, match=r"a\.yaml and .*b\.yml both claim"):
        specloom.register(second)
    assert load_spec("mine").path == first
    discovery.registered.clear()
    monkeypatch.setenv("SPECLOOM_SPECS", str(tmp_path))
    with pytest.raises(SpecloomError, match="both claim"):
        load_spec("mine")
    assert load_spec("llama").model_type == "llama"


def test_a_broken_spec_stops_only_itself(tmp_path, caplog, install):
    install("vanished")
    relative(tmp_path / "specs" / "good.yaml")
    broken = relative(tmp_path / "specs" / "bad.yaml", "llama", body="layer: [")
    with pytest.raises(SpecloomError, match=r"bad\.yaml:\d"):
        specloom.register(broken)
    specloom.register(broken.parent)
    assert "bad.yaml" in caplog.text
    assert specloom.from_config(tiny.config() | {"model_type": "mine"}).model_type == "mine"
    with pytest.raises(SpecloomError, match=r"bad\.yaml"):  # and not the shipped spec that it was to replace
        load_spec("llama")


def test_registering_nothing_is_an_error(tmp_path):
    for path, words in ((tmp_path, r"no \.yaml file"), (tmp_path / "absent", "cannot be read"), (None, "NoneType")):
        with pytest.raises(SpecloomError, match=words):
            specloom.register(path)
    assert discovery.registered == []


def test_a_config_without_a_type_is_found_by_its_architectures():
    config = tiny.config("qwen3", architectures=["Unknown", "Qwen3ForCausalLM"])
    assert specloom.from_config(config | {"model_type": None}).model_type == "qwen3"
    with pytest.raises(SpecloomError, match="no spec has the model_type"):
        specloom.from_config(config | {"model_type": "borrower"})


def test_a_spec_may_extend_the_one_that_it_replaces_and_shipped_relatives_are_untouched(tmp_path):
    specloom.register(relative(tmp_path / "qwen3.yaml", "qwen3", body="norm: {eps: 0.5}"))
    assert load_spec("qwen3").tree["norm"] == {"block": "rms_norm", "eps": 0.5}
    assert load_spec("qwen3_moe").tree["norm"]["eps"] == "$rms_norm_eps"


@pytest.mark.parametrize(
    "header",
    ['model_type: "\\x6dine"\nextends: qwen3', "extends: &same mine\nmodel_type: *same", "model_type:\n- mine"],
)
def test_a_type_is_found_however_it_is_spelt(tmp_path, monkeypatch, header):
    (tmp_path / "other.yaml").write_text(f"spec_version: 1\n{header}\n")
    monkeypatch.setenv("SPECLOOM_SPECS", str(tmp_path))
    assert discovery.find("mine").path.name == "other.yaml"


def test_only_files_that_may_claim_a_type_are_parsed():
    *_, shipped = discovery.levels("granitemoe_swa")
    assert [source.path.stem for source in shipped.sources] == ["granitemoe_swa"]
