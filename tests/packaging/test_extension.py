"""The example package adds a block and a spec through entry points."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

EXAMPLE = Path(__file__).resolve().parents[2] / "examples" / "convolution_mixer"
MISSPELT = "spec_version: 1\nmodel_type: mine\nextends: convolution_lm\nlayer: {mixer: {tap: 2}}\n"


def test_the_example_installs_validates_and_fuzzes(tmp_path):
    source, site = shutil.copytree(EXAMPLE, tmp_path / "source"), tmp_path / "site"
    environment = {**os.environ, "PYTHONPATH": str(site)}

    def python(*arguments):
        command = [sys.executable, "-m", *map(str, arguments)]
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)

    assert "convolution_lm" not in python("specloom", "list").stdout.split()
    installed = python("pip", "install", "--no-deps", "--no-build-isolation", "--target", site, source)
    assert installed.returncode == 0, installed.stderr
    assert "convolution_lm" in python("specloom", "list").stdout.split()

    (tmp_path / "mine.yaml").write_text(MISSPELT)
    checked = python("specloom", "check", "mine.yaml")
    assert checked.returncode == 2
    assert 'mine.yaml:4: layer.mixer: convolution_mixer has no option "tap". Did you mean "taps"?' in checked.stderr
    tested = python("pytest", source)
    assert tested.returncode == 0 and "1 passed" in tested.stdout, tested.stdout
