"""Saving replaces a model's own files and no others, whatever path leads there and however the run ends."""

import json
import os
import shutil
from pathlib import Path

import pytest

from iron import IronError, IronWarning
from iron.checkpoints.staging import Destination, fingerprints

CONFIG = '{"model_type": "llama"}'
OLD = {
    "config.json": CONFIG,
    "quantize_config.json": "{}",
    "model-00001-of-00002.safetensors": "old 1",
    "model-00002-of-00002.safetensors": "old 2",
    "model.safetensors.index.json": "{}",
    "tokenizer.json": '{"model": {"vocab": {"old": 0}}}',
    "chat_template.jinja": "old",
    "additional_chat_templates/rag.jinja": "old",
    "2_Dense/model.safetensors": "old",
}
NEW = {
    "config.json": '{"model_type": "qwen2"}',
    "model.safetensors": "new",
    "tokenizer.json": '{"model": {"vocab": {"new": 0}}}',
    "tokenizer_config.json": "{}",
}
USERS = dict.fromkeys(
    (
        "README.md",
        ".git/HEAD",
        "train.py",
        "features.safetensors",
        "pytorch_model.bin",
        "model.gguf",
        "checkpoint-500/model.safetensors",
        "additional_chat_templates/notes.md",
        "2_Dense/log.txt",
    ),
    "mine",
)


def fill(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}


def save(folder, files=NEW, overwrite=True, **options):
    with Destination(folder, overwrite, "--force", **options).staged() as staging:
        fill(staging, files)


def test_only_the_models_own_files_are_replaced(tmp_path, monkeypatch):
    out = fill(tmp_path / "out", OLD | USERS | {"LICENSE": "mine"})
    out.chmod(0o2750)
    (out / "config.json").chmod(0o600)
    inode = out.stat().st_ino
    monkeypatch.chdir(out)
    with pytest.warns(IronWarning, match="LICENSE is there already"):
        save(".", NEW | {"LICENSE": "the source's"})
    assert files_in(out) == NEW | USERS | {"LICENSE": "mine"}
    assert (out.stat().st_mode & 0o7777, out.stat().st_ino) == (0o2750, inode)
    assert (out / "config.json").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    ("files", "overwrite", "message"),
    [
        (OLD, False, "replace it with --force"),
        ({"model.safetensors": "mine"}, False, "replace it with --force"),
        ({"config.json": '{"learning_rate": 0.1}', "model.safetensors": "mine"}, True, "no model's"),
        ({"config.json": "// settings"}, True, "no model's"),
        ({"adapter_config.json": "{}"}, True, "adapter"),
    ],
)
def test_what_would_be_lost_is_refused(tmp_path, files, overwrite, message):
    with pytest.raises(IronError, match=message):
        save(fill(tmp_path, files), overwrite=overwrite)
    assert files_in(tmp_path) == files


def test_a_model_that_appears_during_the_run_is_not_replaced(tmp_path):
    for out in (tmp_path, tmp_path / "new"):
        with pytest.raises(IronError), Destination(out, False, "--force").staged() as staging:
            fill(staging, NEW)
            fill(out, OLD)
        assert files_in(out) == OLD


def test_links_are_replaced_and_never_written_through(tmp_path):
    other, out = fill(tmp_path / "other", OLD | {"model.safetensors": "other"}), tmp_path / "out"
    before = files_in(other)
    out.mkdir()
    for name in ("config.json", "additional_chat_templates", "2_Dense"):
        (out / name).symlink_to(other / name)
    os.link(other / "model.safetensors", out / "model.safetensors")
    (tmp_path / "link").symlink_to(out)
    new = NEW | {"additional_chat_templates/rag.jinja": "new", "2_Dense/model.safetensors": "new"}
    save(tmp_path / "link", new)
    assert files_in(other) == before and files_in(out) == new and (tmp_path / "link").is_symlink()


@pytest.mark.parametrize(
    "way", ["itself", "dots", "linked", "renamed", "links in", "links through", "shards"]
)
def test_the_source_is_spared_by_any_path(tmp_path, way):
    source = out = fill(tmp_path / "source", {"config.json": CONFIG})
    weights = source / "model.safetensors"
    if way == "links in":
        out = fill(tmp_path / "out", {"model.safetensors": "dense"})
        weights.symlink_to("../out/model.safetensors")
    elif way == "links through":
        out = fill(tmp_path / "out", {"blob": "dense"})
        (out / "model.safetensors").symlink_to("blob")
        weights.symlink_to(out / "model.safetensors")
    elif way == "shards":
        out = fill(source / "parts", {"model.safetensors": "dense"})
        index = json.dumps({"weight_map": {"w": "parts/model.safetensors"}})
        fill(source, {"model.safetensors.index.json": index})
    else:
        weights.write_text("dense")
    source_files = fingerprints(source)
    if way == "dots":
        out = source / "absent" / ".."
    elif way == "linked":
        (out := tmp_path / "link").symlink_to(source)
    elif way == "renamed":
        out = source.rename(tmp_path / "moved")
    before = files_in(tmp_path)
    with pytest.raises(IronError, match="made from"):
        save(out, source_files=source_files)
    assert files_in(tmp_path) == before


def test_a_folder_around_the_source_or_inside_it_is_fine(tmp_path):
    source = fill(tmp_path / "dense", OLD)
    for out in (tmp_path, source / "int4", source / "int4"):
        save(out, source_files=fingerprints(source))
    assert files_in(source) == OLD | {f"int4/{name}": text for name, text in NEW.items()}


def test_a_tokenizer_saved_for_this_model_stays_and_the_old_models_goes(tmp_path):
    edited = {"tokenizer.json": '{"added_tokens": [1], "model": {"vocab": {"new": 0}}}'}
    expected = {"config.json": NEW["config.json"], "model.safetensors": "new"} | edited
    save(fill(tmp_path, edited), overwrite=False)
    assert files_in(tmp_path) == expected
    for is_fresh, tokenizer, after in [(True, edited, expected), (False, edited, NEW), (True, OLD, NEW)]:
        (tmp_path / "tokenizer.json").write_text(tokenizer["tokenizer.json"])
        seconds = (tmp_path / "model.safetensors").stat().st_mtime + (60 if is_fresh else -60)
        os.utime(tmp_path / "tokenizer.json", (seconds, seconds))
        save(tmp_path, keeps_fresh_tokenizer=True)
        assert files_in(tmp_path) == after


def test_a_kill_at_any_moment_leaves_no_mixture_and_the_next_run_clears_up(tmp_path, monkeypatch):
    """A copy of the folder before each rename is what a kill at that moment would have left."""
    out, rename, left = fill(tmp_path / "out", OLD | USERS), Path.rename, []

    def copy_and_rename(path, target):
        left.append(shutil.copytree(out, tmp_path / str(len(left)) / "out"))
        return rename(path, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "rename", copy_and_rename)
        save(out)
    assert len(left) == len(OLD) + 1 + len(NEW)
    for folder in left:
        visible = {name: text for name, text in files_in(folder).items() if not name.startswith(".iron")}
        assert visible == OLD | USERS or "config.json" not in visible
        with pytest.raises(IronError, match="--force"):
            save(folder, overwrite=False)
        assert files_in(folder) in (OLD | USERS, NEW | USERS)


def test_a_killed_run_is_cleared_by_one_beside_it_and_a_live_one_is_not(tmp_path):
    fill(tmp_path, {".iron-0123456789ab.partial/new/model.safetensors": "half"})
    with Destination(tmp_path / "a", False, "--force").staged() as staging:
        fill(staging, NEW)
        save(tmp_path / "b")
        with pytest.raises(IronError, match="another run"):
            save(tmp_path / "a")
    assert sorted(os.listdir(tmp_path)) == ["a", "b"] and files_in(tmp_path / "a") == NEW
