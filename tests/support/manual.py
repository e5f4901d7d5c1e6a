"""The code that the README and the manual show."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def snippets(page, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)


def run(code, **names):
    exec(code, names)
    return names
