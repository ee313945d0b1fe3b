"""A guard that fails in the middle of a call sends the tracer through the resume log."""

import pytest
from jit_support import floats

import cmdbuf
from cmdbuf.jit.function import cache_of


@pytest.fixture
def step():
    """Return a step that branches after a read, and a list of what has run of it."""
    ran = []

    @cmdbuf.jit
    def step(x):
        try:
            x += 1
            ran.append("launched")
            return "large" if x.get()[0] > 3 else "small"
        finally:
            ran.append("ended")

    return step, ran


def test_nothing_is_done_twice(queue, step):
    (step, ran), x = step, floats(queue)
    assert [step(x) for _ in range(6)] == ["small"] * 3 + ["large"] * 3
    assert ran == ["launched", "ended"] * 6 and x.get()[0] == 6
    assert step.stats.replays >= 3


def test_an_answer_is_never_given_to_another_question(queue, step):
    (step, ran), x = step, floats(queue)
    for _ in range(3):
        step(x)
    for first in cache_of(step).root.next:
        del first.questions[5], first.answers[5]
    with pytest.warns(RuntimeWarning, match="plain Python"):  # noqa: SIM117
        with pytest.raises(cmdbuf.Error, match="could not trace it again"):
            step(x)
    assert not ran[6:] and x.get()[0] == 4
    assert step(x) == "large" and x.get()[0] == 5
