"""What drafts gain on three tasks: measured, or modelled for the NPU from a real model's answers."""

from collections.abc import Callable, Sequence
from typing import Any

from iron.bench.tables import BenchReport, Table, figure
from iron.checkpoints import Checkpoint
from iron.errors import IronError
from iron.llm.config import Config
from iron.llm.decoding import Generation
from iron.llm.drafts import LookupDrafter
from iron.llm.model import Model
from iron.llm.outlines import Outline
from iron.llm.passes import MOST_SHORT, SHORT_ROWS, short_rows
from iron.llm.prompts import Prompter
from iron.llm.state import State

ANSWER_TOKENS = 192
_LEAST_CONTEXT = 1024
_CODE = '''\
def summarize_orders(orders, minimum_total=0):
    """Add up the orders of each customer, and list the best customers first."""
    totals = {}
    for order in orders:
        if order["status"] == "cancelled":
            continue
        price = order["quantity"] * order["unit_price"]
        totals[order["customer"]] = totals.get(order["customer"], 0) + price
    result = []
    for customer, total in totals.items():
        if total >= minimum_total:
            result.append({"customer": customer, "total": round(total, 2)})
    result.sort(key=lambda entry: entry["total"], reverse=True)
    return result
'''
_DOCUMENT = """\
Opening hours. The library is open from nine in the morning until six in the evening on weekdays, and until \
noon on Saturdays. It is closed on Sundays and on public holidays.

Borrowing. A member may borrow up to eight books at a time, for three weeks each. A loan can be renewed \
twice, unless another member has asked for the book. Maps, newspapers and anything printed before 1900 must \
stay in the reading room. A book that is returned late costs ten cents a day, and one that is lost must be \
replaced by the member who borrowed it.

Rooms. Two rooms on the first floor can be booked for study groups, free of charge, for up to two hours.
"""
TASKS = {
    "Editing code": f"```python\n{_CODE}```\n\nRewrite this function with `totals` renamed to `spent`.",
    "Quoting a document": f"{_DOCUMENT}\nQuote the whole paragraph on borrowing, word for word.",
    "Free prose": "Write a short story about a lighthouse keeper who finds something on the beach.",
}


def can_answer(checkpoint: Checkpoint, config: Config) -> bool:
    """Say whether a model can chat, and has the context for the tasks."""
    try:
        return config.context >= _LEAST_CONTEXT and Prompter(checkpoint).has_template
    except IronError:  # It has no tokenizer that we can read.
        return False


def measure(model: Model, tokens: int, rounds: int, announce: Callable[[str], None]) -> list[dict[str, Any]]:
    """Answer each task without drafts and with them, in turns. The first round only warms up."""
    model.text.prepare_drafts(model.new_state())
    results = []
    for task in TASKS:
        state, plain, drafted = model.new_state(), [], []
        for number in range(rounds + 1):
            announce(f"{task}: round {number} of {rounds}" if number else f"{task}: warming up")
            plain.append(_answer(model, task, tokens, None, state))
            drafted.append(_answer(model, task, tokens, "lookup", state))
        without, best = (min(each[1:], key=lambda one: one.decode_seconds) for each in (plain, drafted))
        if best.passes:
            counts = {"passes": best.passes, "drafted": best.drafted, "accepted": best.accepted}
            seconds = {"seconds": best.decode_seconds, "seconds_without": without.decode_seconds}
            results.append({"name": task, "tokens": len(best.ids) - 1, **counts, **seconds})
    return results


class _ModelledCosts:
    def __init__(self, model: Outline, position: int) -> None:
        self._seconds = {rows: model.cost(rows, position).seconds for rows in SHORT_ROWS}

    def seconds(self, guesses: int) -> float:
        return self._seconds[short_rows(1 + guesses)]

    def relative(self, guesses: int) -> float:
        return self.seconds(guesses) / self.seconds(0)

    def is_ready(self, guesses: int) -> bool:
        return True


def modelled(model: Outline, position: int, writer: Model, tokens: int) -> list[dict[str, Any]]:
    """Model the passes in which `model` would make the answers that `writer` really gives."""
    costs = _ModelledCosts(model, position)
    answers = {task: _answer(writer, task, tokens, None, writer.new_state()) for task in TASKS}
    return [
        {"name": task, **_replay(answer.prompt, answer.ids, costs)}
        for task, answer in answers.items()
        if len(answer.ids) > 1
    ]


def _replay(prompt: Sequence[int], answer: Sequence[int], costs: _ModelledCosts) -> dict[str, Any]:
    """Drafts never change an answer, so its tokens tell which guesses would stand."""
    drafter = LookupDrafter(prompt, costs)
    drafter.add(answer[0])
    made, passes, drafted, accepted, seconds = 1, 0, 0, 0, 0.0
    while made < len(answer):
        guesses = drafter.propose(min(MOST_SHORT, len(answer) - made) - 1)
        passes += 1
        drafted += len(guesses)
        seconds += costs.seconds(len(guesses))
        for guess in [*guesses, None]:
            token = answer[made]
            drafter.add(token)
            made += 1
            if token != guess:
                break
            accepted += 1
    counts = {"tokens": made - 1, "passes": passes, "drafted": drafted, "accepted": accepted}
    return counts | {"seconds": seconds, "seconds_without": (made - 1) * costs.seconds(0)}


def _prompt(model: Model, task: str) -> str | list[dict[str, str]]:
    return [{"role": "user", "content": TASKS[task]}] if model.text.has_template else TASKS[task]


def _answer(model: Model, task: str, tokens: int, draft: str | None, state: State) -> Generation:
    settings = {"max_tokens": tokens, "temperature": 0, "reasoning_effort": "none", "draft": draft}
    answer = model.generate(_prompt(model, task), state=state, fit=True, **settings)
    list(answer)
    return answer


def table(report: BenchReport) -> Table:
    rate = "Modelled tokens/s" if report["modelled"] else "Tokens/s"
    numeric = "Tokens", "Guesses accepted", "Tokens a pass", f"{rate} without drafts", "With drafts", "Ratio"
    rows = []
    for result in report["drafts"]:
        tokens, seconds, without = result["tokens"], result["seconds"], result["seconds_without"]
        acceptance = f"{result['accepted']} of {result['drafted']}"
        if result["drafted"]:
            acceptance += f", {result['accepted'] / result['drafted']:.0%}"
        rates = figure(tokens / without), figure(tokens / seconds), f"{without / seconds:.2f}x"
        rows.append([result["name"], str(tokens), acceptance, f"{tokens / result['passes']:.2f}", *rates])
    caption = "Greedy answers, with drafts by lookup and without."
    if report["modelled"]:
        caption += f" The answers are those of {report['answers_from']}, and the times are modelled."
    return Table(caption, ("Task", *numeric), rows, numeric)
