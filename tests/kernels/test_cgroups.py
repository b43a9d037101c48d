"""A container's limits, read from the files of either version of control groups."""

import pytest

from specloom.cgroups import cpu_quota, memory_left

V1_UNLIMITED = "9223372036854771712"


def mounted(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text + "\n")
    return folder


@pytest.mark.parametrize(
    ("files", "quota"),
    [
        ({}, None),
        ({"cpu.max": "max 100000"}, None),
        ({"cpu.max": "150000 100000"}, 1.5),
        ({"cpu.max": "150000 0"}, None),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, None),
        ({"cpu/cpu.cfs_quota_us": "25000", "cpu/cpu.cfs_period_us": "50000"}, 0.5),
        ({"cpu/cpu.cfs_quota_us": "25000"}, None),
    ],
)
def test_the_cpu_quota(tmp_path, files, quota):
    assert cpu_quota(mounted(tmp_path, files)) == quota


@pytest.mark.parametrize(
    ("files", "left"),
    [
        ({}, None),
        ({"memory.max": "max", "memory.stat": "anon 300\nfile 600"}, None),
        ({"memory.max": "1000", "memory.stat": "anon 300\nfile 600"}, 700),
        ({"memory.max": "1000", "memory.stat": "anon 0"}, 1000),
        ({"memory.max": "1000", "memory.stat": "anon 1200"}, 0),
        ({"memory.max": "1000"}, None),
        ({"memory/memory.limit_in_bytes": V1_UNLIMITED, "memory/memory.stat": "total_rss 300"}, None),
        ({"memory/memory.limit_in_bytes": "1000", "memory/memory.stat": "rss 1\ntotal_cache 600\ntotal_rss 300"}, 700),
    ],
)
def test_the_memory_left_does_not_count_cached_files(tmp_path, files, left):
    assert memory_left(mounted(tmp_path, files)) == left
