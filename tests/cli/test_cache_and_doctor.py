from iron.backends.cache import cache_dir, get_or_build


def add_entry(label):
    return get_or_build("test", [label], lambda folder: (folder / "data").write_text(label), label)


def test_list_verify_and_clear(iron, machine):
    assert iron("cache", "path").stdout == f"{machine.root / 'cache'}\n"
    assert iron("cache", "list", "--json") == []
    sound, damaged = add_entry("[/one]"), add_entry("two")
    assert "[/one]" in iron("cache", "list").stdout
    assert {entry["path"] for entry in iron("cache", "list", "--json")} == {str(sound), str(damaged)}
    assert iron("cache", "verify").stdout == "2 entries, 0 damaged.\n"

    (damaged / "data").write_text("other")
    assert damaged.name in iron("cache", "verify", status=1).stdout
    assert [each["path"] for each in iron("cache", "verify", "--json", status=1)["damaged"]] == [str(damaged)]

    (cache_dir() / "notes.txt").write_text("mine")
    assert iron("cache", "clear", "--json") == {"removed": 2}
    assert [path.name for path in cache_dir().iterdir()] == ["notes.txt"]


def test_one_long_label_does_not_widen_the_list(iron, machine):
    label = "kernel.cc " + " ".join(f"IRON_MACRO_{number}=1" for number in range(30))
    add_entry(label)
    header, row, _ = iron("cache", "list").stdout.splitlines()
    assert "kernel.cc MACRO_0=1" in row and len(header) < len(row) <= 120
    assert iron("cache", "list", "--json")[0]["label"] == label


def test_importing_a_folder_that_is_no_bundle(iron, machine, tmp_path):
    assert "found none" in iron("cache", "import", tmp_path, status=1).stderr


def test_doctor_gives_fixes_but_passes_without_an_npu(iron, machine):
    assert "Fix: " in iron("doctor").stdout
    statuses = {each["name"]: each["status"] for each in iron("doctor", "--json")["findings"]}
    assert (statuses["NPU"], statuses["host compiler"]) == ("warning", "ok")


def test_doctor_fails_on_an_error(iron, machine, monkeypatch):
    monkeypatch.setenv("PEANO_INSTALL_DIR", "/no/[such]/peano")
    assert "/no/[such]/peano" in iron("doctor", status=1).stdout
