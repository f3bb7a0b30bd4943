"""The search among ways to pair two models."""

from hypothesis import given
from hypothesis import strategies as st

from torch_impl.inspect.choices import Choices, Trial, reorderings, search


def chain(wanted, attempts):
    """Layers of which each agrees if it and all before it have the wanted choice."""

    def attempt(taken):
        attempts.append(taken)
        choices = Choices(taken)
        errors = {}
        right = True
        for layer, value in enumerate(wanted):
            choices.offer([f"axes of {layer}"], [(1,), (2,), (3,)])
            right &= taken.get(f"axes of {layer}", (0,)) == (value,)
            errors[f"dense_{layer}"] = 0.0 if right else 1.0
        return Trial(choices, errors)

    return attempt


@given(st.lists(st.integers(0, 3), min_size=1, max_size=8))
def test_each_layers_choice_is_found(wanted):
    attempt = chain(wanted, [])
    taken = search(attempt({}), attempt, budget=200)
    assert [taken.get(f"axes of {layer}", (0,))[0] for layer in range(len(wanted))] == wanted


@given(st.integers(0, 30))
def test_a_fault_changes_no_choice_and_the_budget_holds(budget):
    attempts = []
    attempt = chain([4, 0, 0, 0], attempts)
    assert search(attempt({}), attempt, budget) == {}
    assert len(attempts) == 1 + budget


@given(st.integers(1, 7))
def test_reorderings_are_other_permutations(count):
    found = reorderings(range(count))
    assert len(set(found)) == len(found) >= count - 1
    assert all(sorted(each) == list(range(count)) != list(each) for each in found)
