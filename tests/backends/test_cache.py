"""The cache under faults: races, kills, damage, and folders that cannot be written."""

import errno
import json
import os
import re
import shutil
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
from support.processes import finish, start_python, wait_until

from iron.backends.cache import (
    cache_dir,
    clear,
    entries,
    export,
    get_or_build,
    import_bundle,
    lookup,
    run_compiler,
    source_digest,
    verify,
)
from iron.dataflow import KernelSource
from iron.errors import BuildError, CacheError, IronValueError


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("IRON_CACHE_DIR", str(tmp_path / "caché [of] things"))
    return tmp_path / "caché [of] things"


class Builder:
    def __init__(self):
        self.builds = 0

    def __call__(self, folder):
        self.builds += 1
        (folder / "src").mkdir()
        (folder / "src" / "a.cc").write_text("source")
        (folder / "binary").write_text("binary")


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().split()[2] != "Z"
    except OSError:
        return False


def test_the_default_folder_is_the_users(monkeypatch, tmp_path):
    monkeypatch.delenv("IRON_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cache_dir() == tmp_path / "iron-quant"


def test_an_entry_is_built_once_for_each_key(root):
    build = Builder()
    assert lookup("test", ["ab", "c"]) is None and entries() == []
    with ThreadPoolExecutor(4) as pool:
        (path,) = set(pool.map(lambda _: get_or_build("test", ["ab", "c"], build, "a label"), range(8)))
    assert build.builds == 1 and lookup("test", ["ab", "c"]) == path
    assert names(root) == [path.name]
    assert [(entry.path, entry.kind, entry.label) for entry in entries()] == [(path, "test", "a label")]
    assert (
        len({path, get_or_build("test", ["a", "bc"], build), get_or_build("other", ["ab", "c"], build)}) == 3
    )


def test_a_kind_cannot_be_a_path():
    with pytest.raises(IronValueError, match="expected a kind"):
        get_or_build("../x", [], Builder())


@pytest.mark.parametrize(
    "spoil",
    [
        lambda entry: (entry / "binary").write_text("bin"),
        lambda entry: (entry / "binary").write_text("binarz"),
        lambda entry: (entry / "binary").unlink(),
        lambda entry: (entry / "extra").touch(),
        lambda entry: (entry / "manifest.json").unlink(),
        lambda entry: (entry / "manifest.json").write_text('{"format": 1, "na'),
        lambda entry: (entry / "manifest.json").write_text("[]"),
        lambda entry: shutil.copytree(get_or_build("test", [2], Builder()), entry, dirs_exist_ok=True),
    ],
)
def test_a_damaged_entry_is_rebuilt(spoil):
    build = Builder()
    path = get_or_build("test", [1], build)
    spoil(path)
    assert [entry.path for entry in verify()] == [path]
    assert (get_or_build("test", [1], build) / "binary").read_text() == "binary"
    assert build.builds == 2 and verify() == {}


def test_a_killed_build_is_redone_and_its_remains_removed(root):
    code = """
        import os, signal
        from iron.backends.cache import get_or_build

        def build(folder):
            (folder / "binary").touch()
            os.kill(os.getpid(), signal.SIGKILL)

        get_or_build("test", [], build)
    """
    with start_python(code) as process:
        assert process.wait() == -signal.SIGKILL
    assert len(names(root)) == 2 and entries() == []
    path = get_or_build("test", [], Builder())
    assert (path / "binary").read_text() == "binary" and names(root) == [path.name]


def test_ctrl_c_stops_a_build_and_all_its_children(root, tmp_path):
    code = """
        import sys
        from iron.backends.cache import get_or_build, run_compiler
        compiler = ["sh", "-c", 'sleep 0.2; sleep 100 & echo $$ $! > "$0"; wait', sys.argv[1]]
        try:
            get_or_build("test", [], lambda folder: run_compiler(compiler, folder))
        except KeyboardInterrupt:
            print("stopped")
    """
    pids = tmp_path / "pids"
    process = start_python(code, pids)
    wait_until(lambda: pids.exists() and pids.read_text())
    process.send_signal(signal.SIGINT)
    assert finish(process, timeout=10) == "stopped"
    wait_until(lambda: not any(map(is_running, pids.read_text().split())), timeout=10)
    assert names(root) == []


def test_a_child_forked_during_a_build_gets_its_result():
    code = """
        import os, signal, threading
        from iron.backends.cache import get_or_build
        started, forked = threading.Event(), threading.Event()

        def build(folder):
            started.set()
            forked.wait()
            (folder / "binary").write_text("from the parent")

        threading.Thread(target=get_or_build, args=("test", [], build)).start()
        started.wait()
        if os.fork() == 0:
            signal.alarm(30)
            print((get_or_build("test", [], build) / "binary").read_text(), flush=True)
            os._exit(0)
        forked.set()
        os.wait()
    """
    assert finish(start_python(code)) == "from the parent"


def test_a_full_folder(root, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=0))

    def crash_linking(folder):
        run_compiler(["sh", "-c", "ulimit -c 0; kill -BUS $$"], folder)

    def fail_to_write(folder):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def fail_to_link(folder):
        run_compiler(["sh", "-c", "echo 'error: a.so: No space left on device'; exit 1"], folder)

    for build in fail_to_write, fail_to_link, crash_linking:
        with pytest.raises(CacheError, match=r"No space left on device.*IRON_CACHE_DIR"):
            get_or_build("test", [], build)
    assert names(root) == []


def test_a_read_only_folder_serves_what_it_has(root, monkeypatch):
    path = get_or_build("test", [1], Builder())
    root.chmod(0o555)
    if os.access(root, os.W_OK):  # the superuser ignores modes

        def refuse(*_):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))

        monkeypatch.setattr(os, "open", refuse)
    try:
        assert get_or_build("test", [1], Builder()) == path
        with pytest.raises(CacheError, match=re.escape(f"{root}: Permission denied")):
            get_or_build("test", [2], Builder())
    finally:
        monkeypatch.undo()
        root.chmod(0o755)


def test_a_file_in_place_of_the_folder(root):
    root.write_text("mine")
    with pytest.raises(CacheError, match="IRON_CACHE_DIR"):
        get_or_build("test", [], Builder())
    assert clear() == 0 and root.read_text() == "mine"


def test_a_failed_build_says_why_and_keeps_a_few_logs(root):
    for i in range(20):
        command = ["sh", "-c", f"echo chatter; echo 'a.cc:{i}: error: no'; exit 3"]
        with pytest.raises(BuildError, match=rf"status 3:\n  a.cc:{i}: error: no\nCommand: sh -c") as error:
            get_or_build("test", [], lambda folder, command=command: run_compiler(command, folder))
    assert "\nchatter\n" in Path(str(error.value).partition("Full log: ")[2]).read_text()
    assert len(names(root)) == 16 and entries() == []
    clear()
    assert names(root) == []


def test_a_missing_compiler(tmp_path):
    with pytest.raises(BuildError, match="cannot run the compiler"):
        run_compiler([tmp_path / "absent"], tmp_path)


def test_arguments_reach_the_compiler_as_they_are(tmp_path):
    text = "a b; $(echo é) 'c'"
    assert (
        run_compiler([sys.executable, "-c", "import sys; print(sys.argv[1])", text], tmp_path) == text + "\n"
    )


def test_clear_removes_only_what_is_ours(root):
    (get_or_build("test", [1], Builder()) / "manifest.json").unlink()
    sound = get_or_build("test", [2], Builder())
    sound.with_suffix(".0123456789abcdef.tmp").mkdir()
    theirs = sorted(["iron-notes", "iron-ore.log", "0" * 32, f"{sound.name}.backup", "manifest.json"])
    for name in theirs:
        (root / name).mkdir()
        (root / name / "manifest.json").write_text("mine")
    (root / f"iron-link-{'0' * 32}").symlink_to(root / "iron-notes")
    assert clear() == 2
    assert names(root) == theirs
    assert all((root / name / "manifest.json").read_text() == "mine" for name in theirs)


def test_a_bundle_carries_entries_to_another_cache(tmp_path):
    build = Builder()
    paths = [get_or_build("test", [i], build) for i in range(2)]
    export(entries(), tmp_path / "bundle")
    clear()
    assert sorted(entry.path for entry in import_bundle(tmp_path / "bundle")) == sorted(paths)
    assert [get_or_build("test", [i], build) for i in range(2)] == paths and build.builds == 2


def test_a_bundle_that_cannot_be_written(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(CacheError, match=r"cannot write to the folder .*file"):
        export([get_or_build("test", [], Builder())], tmp_path / "file")


def edit_manifest(entry, change):
    manifest = json.loads((entry / "manifest.json").read_text())
    change(manifest)
    (entry / "manifest.json").write_text(json.dumps(manifest))


def link_outside(entry):
    (entry / "binary").rename(entry.parent / "outside")
    (entry / "binary").symlink_to(entry.parent / "outside")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda entry: (entry / "binary").write_text("other"), "checksum does not match for binary"),
        (lambda entry: edit_manifest(entry, lambda m: m["files"].update({"../x": ""})), r"\.\./x"),
        (lambda entry: edit_manifest(entry, lambda m: m.update(format=99)), "expected format 1, got 99"),
        (link_outside, "not a plain file"),
        (lambda entry: shutil.rmtree(entry.parent), "found none"),
    ],
)
def test_a_bad_bundle_imports_nothing(tmp_path, spoil, message):
    exported = export([get_or_build("test", [i], Builder()) for i in range(2)], tmp_path / "bundle")
    clear()
    spoil(max(entry.path for entry in exported))
    with pytest.raises(CacheError, match=message):
        import_bundle(tmp_path / "bundle")
    assert entries() == []


def test_the_digest_follows_includes_and_not_locations(tmp_path):
    files = {
        "here/k.cc": "#include <stdint.h>\n#include <lib/a.h>\n",
        "here/include/lib/a.h": '  # include "../b.h"\n',
        "here/include/b.h": "#include <lib/a.h>\n",
        "here/include/unused.h": "",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    shutil.copytree(tmp_path / "here", tmp_path / "there")

    def digest(place, *defines):
        return source_digest(KernelSource(tmp_path / place / "k.cc", defines), [tmp_path / place / "include"])

    (tmp_path / "there/include/unused.h").write_text("// edited")
    assert digest("here") == digest("there")
    (tmp_path / "there/include/b.h").write_text("// edited")
    assert len({digest("here"), digest("there"), digest("here", ("N", 1)), digest("here", ("N", 2))}) == 4
    for define in ("N", "1; int x"), ("N", "1\n"), ("N", 1.5), ("N=1 -o", 1):
        with pytest.raises(IronValueError, match="define"):
            digest("here", define)
    with pytest.raises(BuildError, match="cannot read the kernel source"):
        digest("nowhere")


@pytest.mark.parametrize("ending", ["fails", "writes", "seems to succeed"])
def test_a_cache_that_is_removed_during_a_build_is_named(root, ending):
    def build(folder):
        (folder / "first").write_text("lost")
        shutil.rmtree(root)
        if ending == "fails":
            run_compiler([sys.executable, "-c", "pass"], folder)
        if ending == "seems to succeed":
            folder.mkdir(parents=True)
        (folder / "second").write_text("kept")

    with pytest.raises(CacheError, match=f"{re.escape(str(root))} was removed"):
        get_or_build("test", [1], build)
    assert (get_or_build("test", [1], Builder()) / "binary").exists()
