"""For the tests that use the code of a format's makers, which `make test-makers` installs."""

import importlib.util

import pytest

import specloom
from support import tiny

IDS = tiny.tokens(20)


def installed(package):
    """Only absence skips: a package that fails as it is imported fails the test."""
    found = importlib.util.find_spec(package)
    if found is None:
        pytest.skip(f"{package} is not installed; make test-makers runs this")
    return found


def our_logits(folder):
    return tiny.logits(specloom.load(folder, "float32", "cpu"), IDS)


def assert_proved(folder, package):
    report = specloom.compare(folder)
    report.assert_passed()
    assert report.decoding.package == package
    assert report.decoding.confirmed == report.decoding.tensors > 0, report.decoding.obstacle


def assert_near_the_source(folder, model, most):
    """No decoder is involved. Weights that are decoded wrongly move the logits by more than their own size."""
    theirs = tiny.logits(model, IDS)
    assert 0 < (our_logits(folder) - theirs).norm() / theirs.norm() < most
