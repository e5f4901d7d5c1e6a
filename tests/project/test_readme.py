"""Runs the code that the README and the models page show, and follows the manual's links."""

import re
import shlex
import subprocess
import sys

import numpy as np
import pytest
from support.manual import ROOT, run, snippets

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_operator_snippet():
    names = run(snippets("README.md", "python")[0])
    expected = np.tile(names["weight"].dequantize().sum(axis=1), (8, 1))
    for name, exact in {"y": expected, "z": 30 * np.tanh(expected / 30)}.items():  # The norm of ones is ones.
        assert np.linalg.norm(names[name] - exact) < 0.005 * np.linalg.norm(exact)
    assert names["layer"].cost(names["x"]).dispatches == 1


def test_the_programs_page(capsys, monkeypatch):
    monkeypatch.setenv("IRON_BACKEND", "cpu")  # which alone has a profile
    names = run("".join(snippets("docs/programs.md", "python")))
    assert "Dispatches: 1. Image switches: 0. Host steps: 0." in capsys.readouterr().out
    assert {step.operator for step in names["profile"].steps} == {"QuantizeMX", "DequantMX"}


def test_the_language_models_page(smollm, capsys):
    names = run(snippets("docs/llm.md", "python")[0])
    assert "Paris" in (printed := capsys.readouterr().out) and "Dispatches: 1." in printed
    assert names["logits"].shape == (49152,)


@pytest.mark.extensive
def test_the_agents_page(smollm, capsys):
    run(*snippets("docs/agents.md", "python"))
    city, call, _ = capsys.readouterr().out.split("\n", 2)
    assert "Paris" in city and call == "weather {'city': 'Paris'}"


def test_the_model_snippet(smollm):
    assert "Paris" in run(snippets("README.md", "python")[1])["answer"]


def test_the_command(smollm):
    (command,) = (text for text in snippets("README.md", "sh") if text.startswith("iron generate"))
    done = subprocess.run([sys.executable, "-m", *shlex.split(command)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Paris" in done.stdout and "tokens/s" in done.stderr


def test_the_models_page(smollm, capsys):
    layer = [run(code) for code in snippets("docs/models.md", "python")][-1]
    printed = capsys.readouterr().out
    assert "The capital of France is" in printed and "[8, 256]" in printed
    assert layer["y"].shape == (3, 512)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        linked = page.parent / path if path else page
        assert linked.exists(), path
        assert not anchor or anchor in anchors(linked), f"{path}#{anchor}"
