"""Naming the models of `ports/judged_*.py`, and asserting what is said of them."""

from tests.support import factory

TWO_STEPS = "train.max_steps=2"
LIGHTNING = "frameworks=[tf,lightning]"


def pair(reference, candidate):
    """A port whose name begins with `lit_` is a LightningModule."""
    file = "judged_lit" if candidate.startswith("lit_") else "judged_torch"
    return factory("model.tf", "judged_keras", reference), factory("model.torch", file, candidate)


def given(part, reference=None, candidate=None):
    """Factories for the `optimizer` or the `loss`."""
    named = ("tf", "judged_keras", reference), ("torch", "judged_recipes", candidate)
    return [factory(f"{part}.{side}", file, name) for side, file, name in named if name]


def assert_passes(result, accepted=""):
    assert result["verdict"] == "pass", result["summary"]
    assert {each["name"] for each in result["accepted"]} == set(accepted.split())


def assert_fails(result, kinds, *words):
    assert result["verdict"] == "fail", result["summary"]
    found = result["divergence"]
    assert {cause["kind"] for cause in found["causes"]} == set(kinds.split()), result["summary"]
    for each in words:
        assert each in found["cause"]


def assert_inconclusive(result, *words):
    assert result["verdict"] == "inconclusive", result["summary"]
    (port,) = result["ports"].values()
    for each in words:
        assert each in port["reason"]


def findings(comparison):
    """The words of a comparison's tests that are no pass, by test and verdict."""
    found = {}
    for test in comparison["tests"]:
        if test["verdict"] != "pass":
            found.setdefault((test["test"], test["verdict"]), []).append(test["words"])
    return {key: " ".join(words) for key, words in found.items()}


def application(data, reference, candidate, loss=None):
    """The keys for a pair of `ports/applications`. A name may be `steps.X` or `lightning.X`."""
    kind, _, model = reference.rpartition(".")
    module, _, name = candidate.rpartition(".")
    return (
        factory("data.load", "applications/loaders", data),
        factory("model.tf", f"applications/keras_{kind or 'models'}", model),
        factory("model.torch", f"applications/{module or 'torch'}_models", name),
        *([factory("loss.torch", "applications/torch_losses", loss)] if loss else []),
        "parity.accept=[initializers]",
    )
