"""Conversations keep their caches within a budget, and learn nothing of each other's."""

import pytest
from support.serving import Parrot, serving, user

from iron.serve.caches import BLOCK

ONE_CACHE = 512  # A scripted state takes a byte for each token of its context.


class Chat:
    def __init__(self, client, topic):
        self.client, self.held = client, 0
        self.messages = [{"role": "system", "content": "Be brief."}, *user(f"Tell me of {topic}.")]

    def turn(self):
        """Go on, and say whether all of the turns before were in a cache."""
        answer = self.client.chat.completions.create(model="tiny", messages=self.messages)
        self.messages += [answer.choices[0].message.to_dict(), *user("More.")]
        was_kept = answer.usage.prompt_tokens_details.cached_tokens >= self.held
        self.held = answer.usage.total_tokens - 1
        return was_kept


def cached(client, prompt, **fields):
    if isinstance(prompt[0], dict):
        answer = client.chat.completions.create(model="tiny", messages=prompt, max_tokens=1, **fields)
    else:
        answer = client.completions.create(model="tiny", prompt=prompt, max_tokens=1, **fields)
    return answer.usage.prompt_tokens_details.cached_tokens


def begun(client, *topics):
    chats = [Chat(client, topic) for topic in topics]
    for chat in chats:
        chat.turn()
        assert chat.turn()
    return chats


def test_conversations_that_take_turns_each_keep_their_cache():
    with serving(Parrot()) as client:
        chats = [Chat(client, topic) for topic in ("ants", "bees", "cats")]
        for chat in chats:
            chat.turn()
        assert [chat.turn() for chat in chats * 3] == [True] * 9


def test_the_least_recently_used_goes_first():
    with serving(Parrot(), budget=2 * ONE_CACHE) as client:
        ants, bees = begun(client, "ants", "bees")
        assert ants.turn()
        (cats,) = begun(client, "cats")
        assert (ants.turn(), cats.turn(), bees.turn()) == (True, True, False)


def test_a_side_request_evicts_nobody():
    with serving(Parrot(), budget=2 * ONE_CACHE) as client:
        (ants,) = begun(client, "ants")
        cached(client, user("Give a title to a chat on ants."))
        (bees,) = begun(client, "bees")
        for number in range(3):
            cached(client, user(f"Give {number} tags."))
            cached(client, [*ants.messages[:-1], *user("Give this chat a title.")])
            assert ants.turn() and bees.turn()


def test_with_no_budget_the_latest_conversation_is_still_kept():
    with serving(Parrot(), budget=0) as client:
        ants, bees = begun(client, "ants", "bees")
        assert (bees.turn(), ants.turn()) == (True, False)


@pytest.mark.parametrize("field", ["user", "prompt_cache_key", "safety_identifier"])
def test_callers_who_name_themselves_share_nothing(field):
    with serving(Parrot()) as client:
        prompt = [64] * 300
        counts = [cached(client, prompt, extra_body={field: name}) for name in ("ann", "bob", "", "ann")]
    assert counts == [0, 0, 0, 299]


def test_a_right_guess_at_part_of_a_prompt_looks_like_a_wrong_one():
    with serving(Parrot()) as client:
        known = [64] * (BLOCK + 20)
        in_tokens, in_messages = set(), set()
        for guess in range(5, 9):
            cached(client, [*known, 7, 2, 9, 4])
            in_tokens.add(cached(client, [*known, guess, 60, 61]))
            cached(client, user("My number is 7294."))
            in_messages.add(cached(client, user(f"My number is {guess}000.")))
    assert in_tokens == {BLOCK} and in_messages == {1}
