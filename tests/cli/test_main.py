import os
import subprocess
import sys
import warnings

import click
import pytest
from click.testing import CliRunner
from support.processes import finish, start_python

from iron import IronWarning, __version__
from iron.cli import main
from iron.cli.output import print_table

IRON = [sys.executable, "-m", "iron"]


def test_version():
    done = subprocess.run([*IRON, "--version"], capture_output=True, text=True)
    assert done.stdout == f"iron-quant {__version__}\n"


def test_help_imports_nothing_heavy():
    code = """
        import sys
        from iron.cli import main
        main(["--help"], standalone_mode=False)
        print({"numpy", "rich", "torch"} & sys.modules.keys())
    """
    output = finish(start_python(code))
    assert "selftest" in output
    assert output.endswith("set()")


def test_every_command_has_help(iron):
    for name in main.list_commands(click.Context(main)):
        assert iron(name, "-h").stdout.startswith(f"Usage: iron {name}")
    assert "selftest" in main.list_commands(click.Context(main))


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ("frobnicate", 2, "No such command"),
        ("mlir", 2, "Missing argument"),
        ("mlir unpack --bits 4", 2, "expected one of dequant_i32_bf16, unpack_int"),
        ("mlir unpack_int --element e4m3", 2, "No such option"),
        ("mlir unpack_int --bits 3", 1, "bits must be"),
        ("mlir unpack_int --shape 0x4", 2, "two positive sizes"),
        ("mlir unpack_int --shape 9999999x9999999", 2, "at most 8,589,934,592"),
        ("mlir unpack_int --tile-size 100000", 1, "lower tile_size"),
        ("mlir unpack_int --target npu1 --num-aie-columns 5", 1, "from 1 to 4"),
        ("mlir quantize_mx --dtype int9", 1, "int9"),
        ("mlir gemm_i8 --rows -1", 2, "--rows -1"),
        ("compile", 2, "exactly one of"),
        ("compile --all --model m", 2, "exactly one of"),
        ("compile --all --dtype f16", 2, "--dtype does not go with --all"),
        ("compile --all --backend cpu --output out", 2, "--output is for npu"),
        ("compile --model /no/such/[bold]", 1, "/no/such/[bold]"),
        ("selftest /no/such/folder", 1, "/no/such/folder"),
        ("cache import /no/such/folder", 2, "does not exist"),
        ("completion csh", 2, "bash"),
    ],
)
def test_a_mistake_gets_a_message(iron, words, status, message):
    result = iron(*words.split(), status=status)
    assert message in result.stderr
    assert not result.stdout


@pytest.mark.parametrize(
    ("error", "status", "message"),
    [(KeyboardInterrupt(), 130, "Interrupted."), (MemoryError(), 1, "Error: out of memory.")],
)
def test_interruptions_end_in_one_line(iron, monkeypatch, error, status, message):
    def fail():
        raise error

    monkeypatch.setattr("iron.cli.cache.cache_dir", fail)
    assert iron("cache", "path", status=status).stderr == f"{message}\n"


def test_a_warning_is_one_line(iron, monkeypatch):
    monkeypatch.setattr("iron.cli.cache.cache_dir", lambda: warnings.warn("a\n[b]", IronWarning, 1))
    assert iron("cache", "path").stderr == "Warning: a [b]\n"


@pytest.mark.parametrize("words", [["list"], ["--help"]])
def test_a_closed_pipe_is_silent(words):
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([*IRON, *words], stdout=writer, stderr=subprocess.PIPE, text=True)
    os.close(writer)
    assert (done.returncode, done.stderr) == (1, "")


def test_tables_do_not_read_markup():
    with CliRunner().isolation() as (stdout, *_):
        print_table(["Name"], [["[/bold] :smile: [red]x"]])
        assert stdout.getvalue().decode().splitlines() == ["Name", "[/bold] :smile: [red]x"]


@pytest.mark.parametrize("shell", ["bash", "zsh", "fish"])
def test_completion_scripts(iron, shell):
    assert f"_IRON_COMPLETE={shell}_complete" in iron("completion", shell).stdout


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("iron c", ["cache", "chat", "compile", "completion"]),
        ("iron mlir quant", ["quantize_mx", "quantize_bfp", "quantize_i8"]),
        ("iron compile --target npu1 gem", ["gemm_i8"]),
        ("iron compile QuantizeMX --sc", ["--scale-rule"]),
        ("iron selftest --target n", ["npu1", "npu2"]),
    ],
)
def test_completion(line, expected):
    env = {"_IRON_COMPLETE": "bash_complete", "COMP_WORDS": line, "COMP_CWORD": str(line.count(" "))}
    assert CliRunner().invoke(main, env=env).stdout.split() == [f"plain,{word}" for word in expected]
