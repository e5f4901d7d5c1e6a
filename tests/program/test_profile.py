"""The time of each kind of step."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.numerics import assert_identical

import iron
from iron import Program
from iron.backends import get_backend
from iron.backends.base import HostStep, copy
from iron.backends.buffers import BYTE, Role, Store, View
from iron.errors import IronValueError
from iron.operators import UnpackInt
from iron.program import Profile, running_seconds


def test_each_time_goes_to_its_own_step():
    unpack, codes = UnpackInt(4, backend="cpu"), np.arange(1 << 25, dtype=np.uint8)
    program = Program(lambda large, small: (unpack(small), unpack(codes[:4096]), unpack(large)))
    expected = program(codes, codes[:256])
    with Profile() as profile:
        for _ in range(3):
            results = program(codes, codes[:256])
    for result, plain in zip(results, expected, strict=True):
        assert_identical(result, plain)
    assert [(s.operator, s.constant_bytes, s.count) for s in profile.steps] == [
        ("UnpackInt", 0, 6),
        ("UnpackInt", 4096, 3),
    ]
    assert 0 < profile.steps[1].seconds < profile.steps[0].seconds < profile.seconds
    assert "UnpackInt" in str(profile)


def test_a_step_in_python_is_timed_between_native_ones():
    source, to = (View.of(Store(role, 8)) for role in (Role.INPUT, Role.OUTPUT))
    native, nap = HostStep(copy, (source,), (to,)), HostStep(lambda: time.sleep(0.05), (), ())
    run = get_backend("cpu").prepare((source.store, to.store), (native, native, nap, native))
    times = run.timed([np.ones(8, BYTE), np.zeros(8, BYTE)], ())
    assert len(times) == 4 and min(times) > 0 and times[2] >= 50e6


def test_only_this_thread_within_the_block_is_timed():
    unpack, codes = UnpackInt(4, backend="cpu"), np.zeros(256, np.uint8)
    with Profile() as profile, ThreadPoolExecutor(1) as pool:
        pool.submit(unpack, codes).result()
        unpack(codes)
    unpack(codes)
    assert [step.count for step in profile.steps] == [1]


def test_other_back_ends_are_refused():
    with pytest.raises(IronValueError, match="only cpu"), Profile():
        UnpackInt(4, backend="sim")(np.zeros(256, np.uint8))


def test_the_clock_of_rates_stands_still_while_a_program_is_traced():
    def slow(x):
        time.sleep(0.3)
        return x

    start = running_seconds()
    iron.Program(slow)(np.ones(4, np.float32))
    traced = running_seconds()
    time.sleep(0.1)
    assert traced - start < 0.25 and running_seconds() - traced >= 0.1
