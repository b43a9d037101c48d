"""The CPU backend as a whole: choosing it, its layout, what it declines, and whole programs."""

import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from specloom.errors import ResourceError
from specloom.kernels import ops, reference
from specloom.kernels.backend import Program
from specloom.kernels.cpu import CpuBackend, abi, instruction_sets, library, threads
from specloom.kernels.layouts import Dense
from specloom.kernels.reference import ReferenceBackend
from support.kernels import CPU, OPERATIONS, Buffers, Setting, each_dtype, each_isa, eager_backend, native, run, sizes

META = torch.device("meta")


def test_without_the_libraries_it_says_what_to_do(monkeypatch, tmp_path):
    monkeypatch.setattr(library, "load", lambda isa: library.Library(tmp_path / isa))
    assert instruction_sets() == []
    with pytest.raises(ResourceError, match=r"not built.*C\+\+ compiler.*reinstall"):
        CpuBackend()


@native
def test_the_instruction_set_is_the_best_unless_one_is_named(monkeypatch):
    monkeypatch.delenv("SPECLOOM_CPU_ISA", raising=False)
    assert CpuBackend().isa == instruction_sets()[0]
    monkeypatch.setenv("SPECLOOM_CPU_ISA", "portable")
    assert CpuBackend().isa == "portable"
    assert CpuBackend(instruction_sets()[0]).isa == instruction_sets()[0]
    with pytest.raises(ResourceError, match=r'"mmx".*portable'):
        CpuBackend("mmx")


@native
@each_dtype
@given(sizes(70), sizes(40), st.sampled_from([torch.float64, torch.bfloat16]), st.booleans(), st.data())
def test_a_layout_returns_what_was_written_in_any_pieces(dtype, rows, columns, source, transposed, data):
    values = (torch.randn(columns, rows).T if transposed else torch.randn(rows, columns)).to(source)
    cuts = sorted(data.draw(st.lists(st.integers(0, rows), max_size=4)))
    layout = CpuBackend().allocate(2, rows, columns, dtype, CPU)
    for first, end in data.draw(st.permutations(list(zip([0, *cuts], [*cuts, rows], strict=True)))):
        layout.write(0, first, values[first:end])
        layout.write(1, first, -values[first:end])
    picked = torch.randint(rows, (5,))
    assert torch.equal(layout.matrix(1), -values.to(dtype))
    assert torch.equal(layout.take(picked), values.to(dtype)[picked])


@native
@each_dtype
def test_a_layout_on_huge_pages_returns_what_was_written(dtype):
    values = torch.randn(2501, 1001).to(dtype)
    layout = CpuBackend().allocate(1, *values.shape, dtype, CPU)
    layout.write(0, 0, values)
    assert torch.equal(layout.matrix(), values)


@native
def test_a_layout_refuses_rows_that_it_does_not_have():
    layout = CpuBackend().allocate(1, 5, 4, torch.float32, CPU)
    for first_row, shape in [(3, (3, 4)), (-1, (1, 4)), (0, (5, 3))]:
        with pytest.raises(ValueError, match="outside"):
            layout.write(0, first_row, torch.ones(shape))
    with pytest.raises(IndexError):
        layout.take(torch.tensor([5]))


@native
def test_it_declines_with_a_reason_on_the_meta_device():
    backend = CpuBackend()
    x = torch.empty(2, 1, 2**24, device=META)
    weight = backend.allocate(1, 2**24, 2**24, torch.bfloat16, META)  # half a petabyte
    assert backend.declines(ops.Linear(x, weight, None, x)) is None
    assert "Dense" in backend.declines(ops.Linear(x, Dense(weight.matrix()[None]), None, x))
    assert "bfloat16" in backend.declines(ops.Linear(x.bfloat16(), weight, None, x))
    assert "no native kernel" in backend.declines(ops.Formula("sine", torch.sin, [x], x))
    with pytest.raises(ValueError, match="meta device"):
        backend.lower([ops.Linear(x, weight, None, x)])()


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 4),
        ({"fs/cgroup/cpu.max": "max 100000"}, 4),
        ({"fs/cgroup/cpu.max": "150000 100000"}, 2),
        ({"fs/cgroup/cpu/cpu.cfs_quota_us": "-1", "fs/cgroup/cpu/cpu.cfs_period_us": "100000"}, 4),
        ({"fs/cgroup/cpu/cpu.cfs_quota_us": "300000", "fs/cgroup/cpu/cpu.cfs_period_us": "100000"}, 3),
        ({f"devices/system/cpu/cpu{n}/topology/thread_siblings_list": f"{n % 4},{n % 4 + 4}" for n in range(8)}, 3),
    ],
)
def test_threads_default_to_the_physical_cores_that_may_be_used(monkeypatch, tmp_path, files, cores):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(threads.os, "sched_getaffinity", lambda _: {0, 1, 2, 4}, raising=False)
    monkeypatch.setattr(threads, "_SYSTEM", tmp_path)
    monkeypatch.setattr(threads, "_TORCH_DEFAULT", 8)
    for torchs, expected in ((8, cores), (2, 2)):
        monkeypatch.setattr(torch, "get_num_threads", lambda count=torchs: count)
        assert threads.thread_count() == expected


def test_it_has_a_kernel_for_every_operation_but_formula_and_rounded_attention():
    assert set(abi.OPERATIONS) == OPERATIONS - {ops.Formula, ops.Recur, ops.AttendRounded}


def test_the_reference_runs_every_operation():
    assert set(reference.FUNCTIONS) == OPERATIONS


def chain(make: Buffers) -> list[ops.Op]:
    """Large and tiny operations in turn, each reading what the last one wrote."""
    x, wide, steps = make.randn(3, 1, 48), make.blank(3, 1, 2000), []
    up, down = make.weight(1, 2000, 48, torch.float32), make.weight(1, 48, 2000, torch.float32)
    for _ in range(20):
        steps += [ops.Linear(x, up, None, wide), ops.Limit(wide[:, 0, :64], 0.5, True)]
        steps += [ops.Linear(wide, down, None, x), ops.Norm(x, None, None, 0.1, x)]
    return steps


@each_isa
@pytest.mark.parametrize("thread_count", [1, 2, 5])
def test_a_program_mixes_parallel_and_serial_operations(isa, thread_count):
    setting = Setting(threads=thread_count)
    actual, expected = (run(backend, setting, chain) for backend in (CpuBackend(isa), ReferenceBackend()))
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@native
def test_a_launch_keeps_its_buffers_and_reads_them_afresh():
    x, out = torch.zeros(2, 100_000), torch.empty(2, 100_000)
    launch = CpuBackend().lower([ops.Add(x, torch.ones(2, 100_000), out)])
    gc.collect()
    for value in (1.0, 2.0):
        x.fill_(value)
        launch()
        assert (out == value + 1).all()


@native
def test_a_program_falls_back_between_native_runs():
    x = torch.ones(1, 3)
    double = ops.Add(x, x, x)
    Program([double, ops.Formula("square", torch.square, [x], x), double], CpuBackend(), ReferenceBackend()).run()
    assert x.tolist() == [[8.0] * 3]


@native
def test_launches_from_different_threads_do_not_meet():
    def result(seed: int) -> list[torch.Tensor]:
        make = Buffers(eager_backend(), Setting(seed))
        launch = make.backend.lower(chain(make))
        for _ in range(5):
            launch()
        return make.made

    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(result, range(8)))
    torch.testing.assert_close(together, [result(seed) for seed in range(8)], rtol=0, atol=0)
