"""The host back ends as part of a process: buffers, threads, fork, signals and memory."""

import gc
import signal
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn
from support.host_designs import OBJECT, WORDS, run_design, unary_design, words
from support.processes import finish, start_python

from iron.backends.host import CpuBackend, SimBackend, get_num_threads, set_num_threads
from iron.backends.host.cpu import default_threads
from iron.dataflow import Design
from iron.dataflow.patterns.wiring import Grid
from iron.errors import IronTypeError, IronValueError
from iron.linux import usable_cpus

GRID = Grid("npu2", 8, 2)


@pytest.fixture(scope="module", params=[CpuBackend, SimBackend])
def host(request):
    return request.param()


@pytest.fixture
def four_threads():
    before = get_num_threads()
    set_num_threads(4)
    yield
    set_num_threads(before)


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize("dtype", [bfloat16, float8_e4m3fn, ">u4", bool])
def test_any_dtype_and_read_only_inputs(host, dtype):
    x, y = words(WORDS), np.zeros(WORDS, np.uint32)
    run_design(host, unary_design("copy"), (read_only(x.view(dtype)), y.view(dtype)))
    np.testing.assert_array_equal(y, x)


def test_only_cpu_flushes_subnormals_and_only_while_it_runs(host):
    x, y = np.full(WORDS, 2.0**-126, np.float32), np.ones(WORDS, np.float32)
    run_design(host, unary_design("halve"), [x, y])
    assert (y.view(np.uint32) == (0 if host.name == "cpu" else 1 << 22)).all()
    assert ((x * np.float32(0.5)).view(np.uint32) == 1 << 22).all()


def test_cpu_does_not_compute_padding():
    """A word of 2^32 - 1 would keep `dawdle` busy for an hour, so this runs where it can be stopped."""
    code = """
        import numpy as np
        from support.host_designs import run_design, unary_design
        from iron.backends.host import CpuBackend
        from iron.dataflow.patterns.wiring import Grid
        x, y = np.full((8 * 2 * 3, 16), 2**32 - 1, np.uint32), np.zeros(40, np.uint32)
        x[:3] = 1
        run_design(CpuBackend(), unary_design("dawdle", 3, Grid("npu2", 8, 2)), [x, y])
        print(y.sum())
    """
    assert finish(start_python(code)) == "40"


def test_several_threads_at_once(host, four_threads):
    design = unary_design("copy", 400, GRID)

    def work(seed):
        x = words(GRID.cores * 400 * WORDS - seed, seed=seed)
        for _ in range(200 if host.name == "cpu" else 3):
            y = np.zeros_like(x)
            run_design(host, design, [x, y])
            assert np.array_equal(y, x)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(work, range(6)))


def test_the_gil_is_released(host):
    """The kernel reads the next length only when it gets there, so Python can cut the run short."""
    x, y = np.full((2000, WORDS), 5_000, np.uint32), np.zeros((2000, WORDS), np.uint32)
    thread = threading.Thread(target=run_design, args=(host, unary_design("dawdle", 2000), [x, y]))
    thread.start()
    while not y[0, 0] and thread.is_alive():
        time.sleep(0.001)
    x[:] = 0
    thread.join()
    assert (y[0, 0], y[-1, 0]) == (5_000, 0)


def test_fork_while_another_thread_runs():
    code = """
        import os, signal, threading
        import numpy as np
        from support.host_designs import run_design, unary_design, words
        from iron.backends.host import CpuBackend
        from iron.dataflow.patterns.wiring import Grid
        cpu, design, x = CpuBackend(), unary_design("copy", 1000, Grid("npu2", 8, 2)), words(256_000)

        def works():
            y = np.zeros_like(x)
            run_design(cpu, design, [x, y])
            return np.array_equal(x, y)

        def keep_busy():
            while not done:
                works()

        done = not works()
        thread = threading.Thread(target=keep_busy)
        thread.start()
        for _ in range(10):
            if (child := os.fork()) == 0:
                signal.alarm(30)
                os._exit(0 if works() and len(os.listdir("/proc/self/task")) == 3 else 1)
            print(os.waitpid(child, 0)[1], end="")
        done = True
    """
    assert finish(start_python(code, IRON_NUM_THREADS=3)) == "0" * 10


@pytest.mark.parametrize("name", ["CpuBackend", "SimBackend"])
def test_ctrl_c_stops_a_run(name):
    code = """
        import sys
        import numpy as np
        from support.host_designs import run_design, unary_design
        from iron.backends import host
        from iron.dataflow.patterns.wiring import Grid
        backend, design = getattr(host, sys.argv[1])(), unary_design("dawdle", 100_000, Grid("npu2", 2, 1))
        backend.compile(design)
        x, y = np.full((2, 200_000, 16), 1000, np.uint32)  # minutes of work
        try:
            print("running", flush=True)
            run_design(backend, design, [x, y])
        except KeyboardInterrupt:
            x[:] = 0
            run_design(backend, design, [x, y])
            print(y.any())
    """
    process = start_python(code, name, IRON_NUM_THREADS=2)
    assert process.stdout.readline() == "running\n"
    time.sleep(0.3)
    process.send_signal(signal.SIGINT)
    assert finish(process, timeout=10) == "False"


def test_nothing_is_kept_for_designs_and_arrays_that_are_gone(host):
    template = unary_design("copy")
    design, y = Design(template.image, template.sequence), np.zeros(OBJECT, np.uint8)
    run_design(host, design, [words(WORDS), y])
    references = weakref.ref(design), weakref.ref(y)
    del design, y
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_thread_settings(monkeypatch, four_threads):
    assert get_num_threads() == 4
    with pytest.raises(IronValueError, match="at least 1 thread, got 0"):
        set_num_threads(0)
    with pytest.raises(IronTypeError, match="got float"):
        set_num_threads(2.0)
    monkeypatch.setenv("IRON_NUM_THREADS", "7")
    assert default_threads() == 7
    monkeypatch.setenv("IRON_NUM_THREADS", "many")
    with pytest.raises(IronValueError, match="IRON_NUM_THREADS, got 'many'"):
        default_threads()


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 64),
        ({"pod/job/cpu.max": "max 100000\n"}, 64),
        ({"pod/job/cpu.max": "800000 100000\n", "pod/cpu.max": "250000 100000\n"}, 3),
        ({"cpu/cpu.cfs_quota_us": "200000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 2),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 64),
    ],
)
def test_a_cgroup_quota_limits_the_threads(tmp_path, monkeypatch, files, expected):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64))
    for name, text in {"membership": "0::/pod/job\n", **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert usable_cpus(tmp_path, tmp_path / "membership") == expected
