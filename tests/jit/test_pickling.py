"""A jitted function is copied and pickled as the plain one is."""

import copy
import pickle
from functools import partial

import numpy as np
import pytest
from jit_support import attempt, both_ways, floats
from support import python

import cmdbuf
from cmdbuf.jit.function import options_of

COPIERS = {
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "pickle": lambda thing: pickle.loads(pickle.dumps(thing)),
}


class Account:
    def __init__(self, jit):
        self.entries = [1]
        self.bound = jit(self.accrue)
        self.partial = jit(partial(Account.accrue, self))

    def accrue(self):
        self.entries = [*self.entries[-1:], 2 * self.entries[-1]]

    __call__ = accrue

    @cmdbuf.jit(strict=True)
    def decorated(self):
        self.accrue()


@cmdbuf.jit(strict=True)
def doubled(n):
    return 2 * n


@pytest.mark.filterwarnings("ignore:.* runs as plain Python")
@pytest.mark.parametrize("name", ["bound", "partial", "decorated"])
@pytest.mark.parametrize("copier", COPIERS)
def test_a_copys_step_advances_the_object_that_it_would_undecorated(copier, name):
    def program(jit):
        original = Account(jit)
        for _ in range(3):
            getattr(original, name)()
        twin = COPIERS[copier](original)
        for each in twin, twin, twin, original:
            getattr(each, name)()
            yield original.entries, twin.entries

    both_ways(program, strict=False)


@pytest.mark.parametrize("copier", COPIERS)
def test_a_jitted_object_is_copied_as_the_object_is(copier):
    step = cmdbuf.jit(account := Account(lambda function: None), optimize=False)
    step.note = "kept"
    twin = COPIERS[copier](step)
    twin(), twin(), step()
    assert (account.entries, twin.entries, twin.note) == ([1, 2], [2, 4], "kept")
    assert (step.stats.calls, twin.stats.calls) == (1, 2)


def test_a_deep_copy_replays_on_its_own_arrays(queue):
    class Decay:
        def __init__(self):
            self.x, self.step = floats(queue), cmdbuf.jit(self.halve, strict=True)

        def halve(self):
            self.x *= np.float32(0.5)

    original = Decay()
    original.step(), original.step()
    twin = copy.deepcopy(original, {id(original.x): original.x.copy()})
    for _ in range(3):
        twin.step()
    np.testing.assert_array_equal(original.x.get(), np.arange(8) / 4)
    np.testing.assert_array_equal(twin.x.get(), np.arange(8) / 32)
    assert (original.step.stats.replays, twin.step.stats.replays) == (1, 2)


@pytest.mark.parametrize("copier", COPIERS)
def test_a_function_of_a_module_is_its_own_copy(copier):
    assert doubled(1) == 2
    assert COPIERS[copier](doubled) is doubled
    assert COPIERS[copier](Account.decorated) is Account.decorated


def test_a_local_function_can_be_copied_but_not_pickled():
    def program(jit):
        step = jit(lambda: None)
        yield copy.copy(step) is step, copy.deepcopy(step) is step
        yield type(attempt(pickle.dumps, step)).__name__

    both_ways(program)


def test_cloudpickle_sends_a_closure_with_its_options():
    cloudpickle = pytest.importorskip("cloudpickle")
    offset = 5
    step = cmdbuf.jit(lambda n: n + offset, strict=True)
    step(1.0)
    twin = pickle.loads(cloudpickle.dumps(step))
    assert [twin(n) for n in (1.0, 2.0)] == [6, 7] and twin.stats.replays == 1
    assert options_of(twin) == options_of(step)


def test_a_function_of_a_script_reaches_a_worker(tmp_path):
    (path := tmp_path / "main.py").write_text("""if True:
    import importlib.util, multiprocessing, pickle, sys
    import cmdbuf

    @cmdbuf.jit
    def cube(n, *, sign=-1):
        return sign * n**3

    if __name__ == "__main__":
        assert pickle.loads(pickle.dumps(cube)) is cube
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            assert pool.map_async(cube, [2, 3]).get(120) == [-8, -27]
        if importlib.util.find_spec("cloudpickle"):
            import cloudpickle

            sent = cloudpickle.dumps(cube)
            del cube  # as in a worker that does not have the script
            twin = pickle.loads(sent)
            assert (twin(4), twin(4), twin.stats.replays) == (-64, -64, 1)
            assert twin.__qualname__ == "cube"
    """)
    python(path)
