"""Building for the host: what is rebuilt and when, and the compiler's settings."""

import shlex

import pytest
from support.processes import finish, start_python

from iron.backends.cache import entries, verify
from iron.backends.host import CpuBackend, build
from iron.backends.host.build import find_compiler, load_kernels
from iron.dataflow import Kernel, KernelSource
from iron.dataflow.patterns.stream import Stream, stream_design
from iron.dataflow.patterns.wiring import Grid
from iron.errors import BuildError

# Prints how many processes it started.
COPY = """
    import sys
    import numpy as np
    from support.host_designs import run_design, unary_design, words
    from iron.backends.host import CpuBackend
    spawned = []
    sys.addaudithook(lambda event, _: event == "subprocess.Popen" and spawned.append(event))
    x, y = words(2, 16)
    run_design(CpuBackend(), unary_design("copy"), [x, y])
    assert np.array_equal(y, words(2, 16)[0])
    print(len(spawned))
"""


@pytest.fixture(autouse=True)
def cold_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("IRON_CACHE_DIR", str(tmp_path / "my caché"))


@pytest.fixture
def source(tmp_path):
    folder = tmp_path / "my kérnels"
    folder.mkdir()
    (folder / "value.h").write_text("#define VALUE 1\n")
    (folder / "k.cc").write_text('#include "value.h"\nextern "C" int value() { return VALUE; }\n')
    return KernelSource(folder / "k.cc")


def define_value(source, text):
    source.path.with_name("value.h").write_text(f"#define VALUE {text}\n")


def value(source, mode="cpu", target="npu2"):
    return load_kernels(source, mode, target).value()


@pytest.mark.extensive
def test_eight_processes_build_each_entry_once_and_without_a_home(tmp_path):
    homes = [None, tmp_path / "absent"] * 4
    processes = [start_python(COPY, HOME=home, XDG_CACHE_HOME=None) for home in homes]
    assert sum(int(finish(process)) for process in processes) == 4  # two compiles and two links
    assert sorted(entry.kind for entry in entries()) == ["cpu", "executor"]
    assert [path.name for path in tmp_path.iterdir()] == ["my caché"]
    assert finish(start_python(COPY)) == "0"

    kernels = next(entry.path for entry in entries() if entry.kind == "cpu")
    assert (kernels / "src" / "patterns.cc").is_file() and "-O3" in (kernels / "build.log").read_text()
    (kernels / "library.so").write_bytes((kernels / "library.so").read_bytes()[:1000])
    assert finish(start_python(COPY)) == "2"
    assert verify() == {}


def test_editing_a_header_rebuilds(source):
    assert value(source) == 1
    define_value(source, 2)
    assert value(source) == 2


def test_a_header_edited_during_the_build_is_not_cached(source, monkeypatch):
    monkeypatch.setattr(build, "copy_sources", lambda *_: define_value(source, 2))
    with pytest.raises(BuildError, match="changed while it was being built"):
        value(source)
    assert entries() == []


def test_the_key_covers_target_mode_defines_and_processor(source, monkeypatch):
    define_value(source, "__AIE_ARCH__ + N")
    one, two = (KernelSource(source.path, (("N", n),)) for n in (100, 200))
    assert [value(one), value(two), value(one, target="npu1"), value(one, "sim")] == [121, 221, 120, 121]
    monkeypatch.setattr(build, "processor", lambda: ("another",))
    value(one)
    assert len(entries()) == 5


def test_the_targets_share_a_cpu_object_but_no_sim_object(source):
    define_value(source, 1)
    for mode, count in (("cpu", 1), ("sim", 3)):
        assert value(source, mode, "npu1") == value(source, mode, "npu2") == 1
        assert len(entries()) == count


def test_flags_in_iron_cxx_win(source, monkeypatch):
    define_value(source, "__cplusplus")
    assert value(source) == 202002
    monkeypatch.setenv("IRON_CXX", "-std=c++17")
    assert value(source) == 201703
    monkeypatch.setenv("IRON_CXX", shlex.join([find_compiler().compiler[0], "c++", "-std=c++14"]))
    assert value(source) == 201402


@pytest.mark.parametrize(
    ("setting", "message"),
    [("/absent/clang++", "cannot run IRON_CXX"), ("true", "to be a clang"), ("'clang", "a command line")],
)
def test_a_bad_iron_cxx(source, monkeypatch, setting, message):
    monkeypatch.setenv("IRON_CXX", setting)
    with pytest.raises(BuildError, match=message):
        value(source)


def test_a_compile_error_is_quoted(source):
    define_value(source, "nonsense")
    with pytest.raises(BuildError, match=r"k\.cc:2:\d+: error: use of undeclared identifier 'nonsense'"):
        value(source)


def test_a_missing_function_is_named(source):
    design = stream_design(Stream(Kernel("absent", source), (64,), (64,)), Grid("npu2", 1, 1), 1)
    with pytest.raises(BuildError, match='extern "C" function absent'):
        CpuBackend().compile(design)
