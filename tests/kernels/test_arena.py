import re
from itertools import pairwise
from pathlib import Path

import psutil
import pytest
import torch

from specloom.kernels.cpu.arena import Arena, keep_on_small_pages

CPU, MIB = torch.device("cpu"), 2**20


def test_tensors_are_zeroed_aligned_and_apart():
    arena = Arena()
    sizes = [5, 200_001, 17 * MIB, 300_003, *[15 * MIB + 1] * 9]  # the last does not fit the first region
    tensors = [arena.zeros((size,), torch.uint8, CPU) for size in sizes]
    spans = sorted((tensor.data_ptr(), tensor.data_ptr() + len(tensor)) for tensor in tensors)
    assert [len(tensor) for tensor in tensors] == sizes
    assert all(start % 64 == 0 for start, _ in spans)
    assert all(end <= start for (_, end), (start, _) in pairwise(spans))
    assert not any(tensor.any() for tensor in tensors)
    assert tensors[3].data_ptr() == tensors[1].data_ptr() + 200_064


@pytest.mark.skipif(not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="this system has no huge pages")
def test_the_system_is_told_to_give_no_huge_pages():
    tensor = torch.empty(64 * MIB, dtype=torch.uint8)
    keep_on_small_pages(tensor)
    areas = re.findall(r"^(\w+)-(\w+) .*?^VmFlags:(.*?)$", Path("/proc/self/smaps").read_text(), re.M | re.S)
    (flags,) = (flags for low, high, flags in areas if int(low, 16) <= tensor[MIB:].data_ptr() < int(high, 16))
    assert "nh" in flags.split()


def test_memory_is_returned_while_the_arena_lives():
    arena, process = Arena(), psutil.Process()
    tensors = [arena.zeros((8 * MIB,), torch.uint8, CPU).fill_(1) for _ in range(6)]
    held = process.memory_info().rss
    del tensors
    assert process.memory_info().rss < held - 40 * MIB
    assert not arena.zeros((8 * MIB,), torch.uint8, CPU).any()
