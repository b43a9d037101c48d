"""Ranks and replicas on two hosts. These are the only tests that start Ray, since no traffic can leave these hosts."""

import json

import pytest

import specloom
from support import across_hosts, hosts, replicas


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return replicas.saved(tmp_path_factory.mktemp("model"))


def test_ranks_on_two_hosts_answer_as_one_rank_does_until_one_dies(folder):
    with specloom.load(folder, device="cpu", memory="64MiB") as model:
        expected = model.generate("Hello", 8, ignore_eos=True, logprobs=0).logprobs
    hosts.run(across_hosts.ranks_serve_until_one_dies, folder, json.dumps([each.logprob for each in expected]))


def test_the_life_of_replicas_on_two_hosts_with_ray(folder):
    hosts.run(across_hosts.replicas_on_ray, folder)
