"""Resolves OmegaConf's `${...}` in a config's values, within limits."""

from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import InterpolationResolutionError, OmegaConfBaseException
from omegaconf.grammar_visitor import GrammarVisitor

from twinrun.shared.errors import InputError

MAX_LOOKUPS = 2_000
MAX_CHARACTERS = 250_000


def resolve(tree: dict[str, Any]) -> Any:
    """The tree with its values resolved. OmegaConf itself limits only YAML's aliases."""
    evaluate = GrammarVisitor.visitInterpolation
    lookups = characters = 0

    def counted(visitor: GrammarVisitor, context: Any) -> Any:
        nonlocal lookups, characters
        value = evaluate(visitor, context)
        lookups += 1
        characters += len(str(value))
        if lookups > MAX_LOOKUPS or characters > MAX_CHARACTERS:
            raise InterpolationResolutionError(
                f"${{...}} expands beyond a config's limit of {MAX_LOOKUPS:,} look-ups and "
                f"{MAX_CHARACTERS:,} characters. Nest fewer, or build the value in your factory."
            )
        return value

    try:
        config = OmegaConf.create(tree)
        GrammarVisitor.visitInterpolation = counted  # type: ignore[method-assign, assignment]
        try:
            _read_every_value(config)
        finally:
            GrammarVisitor.visitInterpolation = evaluate  # type: ignore[method-assign]
        return OmegaConf.to_container(config, resolve=True)
    except OmegaConfBaseException as error:
        raise InputError(f"{error.full_key}: {str(error).splitlines()[0]}") from None
    except RecursionError:
        raise InputError("Lists or mappings hold each other through ${...}. Remove one.") from None


def _read_every_value(node: Any) -> None:
    """Evaluates each `${...}` once for every use of its value, which `to_container` does not."""
    if OmegaConf.is_config(node):
        for key in node if isinstance(node, DictConfig) else range(len(node)):
            if not OmegaConf.is_missing(node, key):
                _read_every_value(node[key])
