"""The package works away from the checkout. Its dependencies are those of the running environment."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import specloom

ROOT = Path(__file__).resolve().parents[2]
NOT_BUILT = "The native CPU kernels were not built"


def run(*command, cwd, **variables):
    variables["OMP_NUM_THREADS"] = "1"  # as in this process
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


@pytest.fixture
def checkout(tmp_path):
    """The working tree, without what has been built in it."""
    unwanted = shutil.ignore_patterns(".*", "*.so", "*.egg-info", "__pycache__", "build", "dist", "*venv*")
    return shutil.copytree(ROOT, tmp_path / "checkout", symlinks=True, ignore=unwanted)


class Install:
    def __init__(self, source, folder, **variables):
        self.folder, self.site = folder, folder / "site"
        options = ["--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir", "--target", self.site]
        run(sys.executable, "-m", "pip", "install", *options, source, cwd=folder, **variables)
        found = self.python("-c", "import specloom as s; print(s.__path__[0], *s.architectures())").stdout
        assert found.split() == [*str(self.site / "specloom").split(), *specloom.architectures()]

    def python(self, *arguments):
        return run(sys.executable, *arguments, cwd=self.folder, PYTHONPATH=str(self.site))

    def generate(self, model):
        command = self.site / "bin" / "specloom"
        return self.python(command, "generate", model, "Hi", "--raw", "--max-new-tokens", 12, "--device", "cpu")


@pytest.mark.skipif(not shutil.which("c++"), reason="there is no C++ compiler")
def test_a_wheel_built_from_the_sdist_runs_on_native_kernels(checkout, tmp_path, llama_folder, llama):
    build = [sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path / "dist", checkout]
    run(*build, cwd=tmp_path, SPECLOOM_BUILD_ISAS="portable")
    shutil.rmtree(checkout)
    (wheel,) = (tmp_path / "dist").glob("*.whl")
    install = Install(wheel, tmp_path)
    done = install.generate(llama_folder)
    assert done.stdout == llama.generate("Hi", 12).text.replace("\r", "\n") + "\n"
    assert "cpu backend" in done.stderr and NOT_BUILT not in done.stderr
    assert (install.site / "specloom" / "py.typed").exists()
    assert sorted(os.listdir(install.site / "specloom" / "formats")) == sorted(os.listdir(ROOT / "formats"))


@pytest.mark.skipif(not shutil.which("git"), reason="there is no git")
def test_a_git_url_installs_without_a_compiler_and_says_so_once(checkout, tmp_path, llama_folder, llama):
    git = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for step in (["init"], ["add", "."], ["commit", "--no-verify", "-m", "Everything"]):
        run(*git, *step, cwd=checkout)
    absent = str(tmp_path / "no-compiler")
    install = Install(f"git+{checkout.as_uri()}", tmp_path, CC=absent, CXX=absent)
    shutil.rmtree(checkout)
    done = install.generate(llama_folder)
    assert done.stdout == llama.generate("Hi", 12).text.replace("\r", "\n") + "\n"
    assert "reference backend)" in done.stderr and done.stderr.count(NOT_BUILT) == 1

    script = """
import sys, specloom
print(*(specloom.from_config(sys.argv[1], "cpu").backend for _ in range(2)))
try:
    specloom.from_config(sys.argv[1], "cpu", backend="cpu")
except specloom.SpecloomError as error:
    print(error)
"""
    done = install.python("-c", script, llama_folder / "config.json")
    assert done.stdout.startswith("reference reference\n") and "Install a C++ compiler" in done.stdout
    assert done.stderr.count(NOT_BUILT) == 1
