"""Packed weights are kept in the cache and mapped, and never outlive their source."""

import errno
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from support import decoders

import iron.llm
from iron.backends import cache
from iron.backends.cache import mapped
from iron.errors import IronValueError
from iron.llm.packing import Packer

IDS = [5, 6, 7]


@pytest.fixture
def home(tmp_path, monkeypatch):
    """Weights get a cache of their own. Kernels stay in the usual one, so that none is built again."""

    class Store:
        def __getattr__(self, name):
            return (lambda: tmp_path / "cache") if name == "cache_dir" else getattr(cache.store, name)

    monkeypatch.setattr(mapped, "store", Store())
    return tmp_path / "cache"


@pytest.fixture
def source(tmp_path):
    return shutil.copy(decoders.locate(decoders.GGUFS[0]), tmp_path / "model.gguf")


def logits(source, **options):
    return iron.llm.load(source, **{"backend": "cpu"} | options).new_state().feed(IDS)


def kept(home):
    return sorted(path.name for path in home.glob("iron-weights-*"))


def forbid_packing(monkeypatch):
    monkeypatch.setattr(Packer, "_linear", lambda *_: pytest.fail("it packed again"))


def test_a_second_load_packs_nothing_on_any_back_end_and_gives_the_same(home, source, monkeypatch):
    monkeypatch.setenv("IRON_WEIGHTS_CACHE_GB", "0")
    expected = logits(source)
    assert kept(home) == []
    monkeypatch.delenv("IRON_WEIGHTS_CACHE_GB")
    np.testing.assert_array_equal(logits(source), expected)
    forbid_packing(monkeypatch)
    np.testing.assert_array_equal(logits(source), expected)
    assert iron.llm.load(source, backend="sim", target="npu1").backend == "sim"
    (entry,) = (cache.store.describe(home / name) for name in kept(home))
    assert (entry.kind, entry.label) == ("weights", "model.gguf")
    assert cache.store.damage(entry.path, entry.path.name) is None


def test_a_model_outlives_its_entry(home, source):
    logits(source)
    model = iron.llm.load(source, backend="cpu")
    expected = model.new_state().feed(IDS)
    shutil.rmtree(home)
    np.testing.assert_array_equal(model.new_state().feed(IDS), expected)


def test_a_changed_source_is_packed_again_even_with_its_old_time(home, source):
    before, status = logits(source), source.stat()
    tensor = iron.load_weights(source)._tensors["blk.0.ffn_down.weight"]
    with source.open("r+b") as file:
        file.seek(tensor.offset)
        file.write(bytes(tensor.nbytes))
    os.utime(source, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert not np.array_equal(logits(source), before)


def test_options_have_entries_of_their_own(home, source):
    assert not np.array_equal(logits(source), logits(source, head="int4"))
    assert len(kept(home)) == 2


@pytest.mark.parametrize("name", ["data", "index.json", "manifest.json"])
def test_a_damaged_entry_is_made_again(home, source, name, monkeypatch):
    expected = logits(source)
    path = home / kept(home)[0] / name
    path.write_bytes(bytes(path.stat().st_size))
    np.testing.assert_array_equal(logits(source), expected)
    forbid_packing(monkeypatch)
    np.testing.assert_array_equal(logits(source), expected)


@pytest.mark.parametrize("broken", ["_append", "_begin", "fsync"])
def test_a_full_or_read_only_disk_costs_only_the_speed(home, source, broken, monkeypatch):
    append, calls = mapped.MappedEntry._append, []

    def fail(*arguments):
        calls.append(1)
        if broken == "_append" and len(calls) < 5:
            return append(*arguments)
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os if broken == "fsync" else mapped.MappedEntry, broken, fail)
        result = logits(source)
    assert calls and kept(home) == []
    np.testing.assert_array_equal(result, logits(source))


def test_the_least_recently_used_weights_go_and_nothing_else(home, source, monkeypatch):
    copies = [shutil.copy(source, source.with_name(f"{name}.gguf")) for name in "abc"]
    logits(copies[0])
    (first,) = kept(home)
    bundle = home / cache.store.entry_name("npu-xclbin", [])
    bundle.mkdir()
    os.utime(bundle, (0, 0))
    monkeypatch.setenv("IRON_WEIGHTS_CACHE_GB", str(2.5 * cache.store.describe(home / first).nbytes / 1e9))
    for copy in (copies[1], copies[0], copies[2]):
        logits(copy)
    assert sorted(cache.store.describe(home / name).label for name in kept(home)) == ["a.gguf", "c.gguf"]
    assert bundle.exists()
    monkeypatch.setenv("IRON_WEIGHTS_CACHE_GB", "lots")
    with pytest.raises(IronValueError, match="IRON_WEIGHTS_CACHE_GB"):
        logits(source)


def test_the_next_load_clears_what_a_killed_one_left(home, source):
    code = "import iron.llm, os, sys; iron.llm.load(sys.argv[1], progress=lambda *_: os._exit(9))"
    subprocess.run([sys.executable, "-c", code, source], env=os.environ | {"IRON_CACHE_DIR": str(home)})
    assert any(name.endswith(".tmp") for name in kept(home))
    logits(source, head="int8")
    assert not any(name.endswith(".tmp") for name in kept(home))
