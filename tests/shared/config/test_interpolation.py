"""`${...}` and YAML aliases: what they give, and where they stop."""

import pytest
import yaml

from twinrun.shared.config.loading import load
from twinrun.shared.errors import InputError


@pytest.fixture
def arguments_of(tmp_path):
    def arguments_of(text):
        indented = "".join(f"    {line}\n" for line in text.splitlines())
        (tmp_path / "e.yaml").write_text(f"model:\n  args:\n{indented}")
        return load([f"experiment={tmp_path / 'e.yaml'}"]).model.args

    return arguments_of


def doubling(level, levels, first="x", order=list):
    """Each level holds the one before twice, where `level` has an @."""
    lines = [f"a{n + 1}: {level.replace('@', f'model.args.a{n}')}" for n in range(levels)]
    return "\n".join(order([f"a0: {first}", *lines]))


@pytest.mark.parametrize("order", [list, reversed])
@pytest.mark.parametrize(
    ("level", "first"),
    [
        ("'${@}${@}'", "x"),
        ("'${@}${@}'", "''"),
        ("'${@}${@}'", "x" * 10_000),
        ("['${@}', '${@}']", "x"),
        ("{p: '${@}', q: '${@}'}", "x"),
        ("'${oc.select:@}${oc.select:@}'", "''"),
        ("'${oc.create:[${@},${@}]}'", "x"),
        (r"""'${oc.decode:"[\${@},\${@}]"}'""", "x"),
        ("{p: '${oc.dict.values:@}', q: '${oc.dict.values:@}'}", "{p: 1}"),
    ],
    ids=lambda value: value[:40],
)
def test_doubling_stops_at_the_limit(arguments_of, level, first, order):
    """Few enough levels that without the limit this fails, and does not fill the memory."""
    with pytest.raises(InputError, match=r"model\.args\..*limit of 2,000 look-ups"):
        arguments_of(doubling(level, 12, first, order))


def test_ordinary_use_is_untouched(arguments_of):
    text = doubling("['${@}', '${@}']", 2, "'${oc.env:NO_SUCH_VARIABLE,v}'") + "\nopen: '???'"
    assert arguments_of(text) == {"a0": "v", "a1": ["v"] * 2, "a2": [["v"] * 2] * 2, "open": "???"}
    many = {f"k{n}": "${model.args.width}" for n in range(500)}
    assert set(arguments_of(yaml.dump(many | {"width": 8})).values()) == {8}


def test_lists_that_hold_each_other_are_refused(arguments_of):
    with pytest.raises(InputError):
        arguments_of("a: ['${model.args.b}']\nb: ['${model.args.a}']")


def test_yaml_aliases_that_double_are_refused(arguments_of):
    lines = ["a0: &a0 [x]", *(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]" for n in range(14))]
    with pytest.raises(InputError, match="expansion exceeds"):
        arguments_of("\n".join(lines))
    with pytest.raises(InputError, match="Cannot read model"):
        load([f"model.args={{{', '.join(lines)}}}"])
