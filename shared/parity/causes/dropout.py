"""Dropout: where the two sides' declarations differ."""

from collections.abc import Iterator

from twinrun.shared.model.description import Description, DropoutSite, Layer
from twinrun.shared.parity.evidence import Evidence
from twinrun.shared.parity.findings import Finding
from twinrun.shared.parity.sides import Pair, Sides
from twinrun.shared.parity.tolerances import same_constant

_MISSING_FIX = (
    "Put dropout in the same places, and pass it the training flag. Lightning's Trainer leaves a "
    "module in eval mode if it finds it so, and so may a train() of your own."
)
_NOISE_FIX = "Draw the same noise on both sides, and in the same modes."
_ACCEPT = "accept the difference with parity.accept=[recurrent_dropout]."
_RECURRENT_FIX = (
    "Keras drops the same input features at every time step: put nn.Dropout1d over N, C, T in "
    f"front of the layer, or {_ACCEPT}"
)
_NO_MATCH = f"PyTorch's recurrent layers have none. Take it out of the Keras model, or {_ACCEPT}"


def review(sides: Sides, evidence: Evidence) -> None:
    """Records what cannot be checked with shared masks."""
    evidence.doubt_unless_accepted(doubts(sides))
    if split := _split_otherwise(sides):
        evidence.doubts.append(split)
        evidence.excused |= {"forward", "loss", "gradient", "statistics"}
    for side, info in sides.each():
        if layers := list(info.description.fused_dropout):
            words = (
                "Dropout in recurrent or attention layers was switched off in {side} ({layers}). "
                "It was compared by its rate and its effect."
            )
            evidence.warnings.append(Finding("fused_dropout", words, side=side, layers=layers))


def masked_causes(sides: Sides) -> Iterator[Finding]:
    """The differences between the sites that take shared masks."""
    reference, candidate = _sites(sides, fusable=False)
    for name in reference | candidate:
        if name not in reference or name not in candidate:
            side = sides.names.reference if name in reference else sides.names.candidate
            words = "only {side} has {site}"
            fix = _MISSING_FIX if (reference | candidate)[name].draws == "mask" else _NOISE_FIX
            missing = Finding("dropout_missing", words, fix, side=side, site=name)
            yield _discarded(sides, name) or _switched_off(sides, side) or missing
        elif cause := _site_cause(name, Pair(reference[name], candidate[name])):
            yield cause


def latent_causes(sides: Sides) -> Iterator[tuple[str, Finding]]:
    """The differences that shared masks hide or that are switched off, each with its layer."""
    fixed = [name for name, s in sides.each() if any(d.fixed_seed for d in s.description.dropouts)]
    if len(fixed) == 1:
        words = "dropout or noise draws the same values at every step in {side}"
        fix = "Do not set a seed in the forward pass."
        yield "model", Finding("dropout_seed", words, fix, side=fixed[0])
    yield from (("model", cause) for cause in masked_causes(sides) if cause.kind == "dropout_rate")
    for layer in sides.reference.layers:
        yield from ((layer.name, cause) for cause in _fused_causes(sides, layer))


def doubts(sides: Sides) -> Iterator[Finding]:
    """Keras's recurrent layers keep one mask for a sequence, and most ports draw one a step."""
    for name in (layer.name for layer in sides.reference.layers):
        inside = sides.setting(name, "own dropout")
        pairs = zip(sides.models, inside, strict=True)
        outside = [model for model, rate in pairs if not rate and model.fused_dropout.get(name)]
        if len(outside) == 1 and any(inside):
            site = _site_before(outside[0], name)
            if not (site and site.broadcast):
                words = "Keras's dropout in {layer} has one mask for all time steps"
                fix = "The port draws one for each; nn.Dropout1d over N, C, T does as Keras does."
                yield Finding("recurrent_dropout", words, fix, layer=name)


def evaluation_causes(sides: Sides) -> list[Finding]:
    words = "dropout is left on in evaluation in {side} ({sites})"
    fix = "Pass the training flag on: F.dropout(x, p, training=self.training)."
    return [
        Finding("dropout_in_evaluation", words, fix, side=side, sites=sites)
        for side, info in sides.each()
        if (sites := info.description.dropout_in_evaluation)
    ]


def has_the_same_masks(sides: Sides) -> bool:
    """Whether all the dropout that is switched off can take shared masks on both sides."""
    in_kernels = any(
        not _site_before(model, layer) or any(sides.setting(layer, "own dropout"))
        for model in sides.models
        for layer in model.fused_dropout
    )
    reference, candidate = _sites(sides, fusable=True)
    return reference.keys() == candidate.keys() and not in_kernels


def _split_otherwise(sides: Sides) -> Finding | None:
    """Dropout on each of several branches drops what one on their concatenation does."""
    by_name = _sites(sides, fusable=False)
    unpaired = [
        [site for name, site in one.items() if name not in other or other[name].size != site.size]
        for one, other in (by_name, by_name[::-1])
    ]
    every = [*unpaired[0], *unpaired[1]]
    totals = {
        (sum(s.size for s in sites), frozenset(source for s in sites for source in s.input.sources))
        for sites in unpaired
    }
    if len(totals) > 1 or len({s.rate for s in every}) != 1 or any(s.broadcast for s in every):
        return None
    words = "The {site} is split into other parts on each side, so the masks cannot be shared."
    fix = "To have it checked, put it on the same side of the concatenation."
    return Finding("dropout_split", words, fix, site=every[0].name)


def _fused_causes(sides: Sides, layer: Layer) -> Iterator[Finding]:
    """The differences in the dropout in or before a recurrent or attention layer."""
    name = layer.name
    rates = sides.models.map(lambda model: model.fused_dropout.get(name, 0.0))
    sites = sides.models.map(lambda model: _site_before(model, name))
    masks = sites.map(lambda site: site.broadcast if site else "")
    inside = any(sides.setting(name, "own dropout"))
    if not same_constant(*rates):
        words = "the rate of dropout in or before {layer} is {rates}"
        kind = "recurrent_dropout" if inside else "dropout_rate"
        fix = _RECURRENT_FIX if inside else "Use the same rate."
        discarded = (_discarded(sides, site.name) for site in sites if site)
        yield next(filter(None, discarded), Finding(kind, words, fix, layer=name, rates=rates))
    elif rates.reference and inside:
        features = layer.shapes["kernel"][0]
        for site in (site for site in sites if site and site.broadcast):
            if not (site.broadcast.split("x")[0] == "1" and site.size == features):
                drawn = (site.broadcast if each is site else f"1x{features}" for each in sites)
                yield _axis_cause(f"dropout before {name}", Pair(*drawn))
    elif rates.reference and masks.reference != masks.candidate:
        yield _axis_cause(f"dropout before {name}", masks)
    rates = sides.setting(name, "recurrent dropout").map(lambda rate: rate or 0.0)
    if not same_constant(*rates):
        words = "the recurrent_dropout of {layer} is {rates}"
        yield Finding("recurrent_dropout", words, _NO_MATCH, layer=name, rates=rates)


def _sites(sides: Sides, *, fusable: bool) -> Pair[dict[str, DropoutSite]]:
    return sides.models.map(
        lambda model: {
            s.name: s for s in model.dropouts if s.fusable == fusable and s.size and not s.discarded
        }
    )


def _site_before(model: Description, name: str) -> DropoutSite | None:
    layer = model.layer(name)
    sites = (site for site in model.dropouts if site.fusable)
    return next((s for s in sites if layer and s.input.sources == layer.input.sources), None)


def _discarded(sides: Sides, name: str) -> Finding | None:
    for side, info in sides.each():
        if any(site.discarded and site.name == name for site in info.description.dropouts):
            words = "the result of {site} is thrown away in {side}"
            fix = "Go on with its result: x = dropout(x)."
            return Finding("dropout_discarded", words, fix, site=name, side=side)
    return None


def _switched_off(sides: Sides, side_with_dropout: str) -> Finding | None:
    for side, info in sides.each():
        if info.dropout_switched_off and side != side_with_dropout:
            words = (
                "{layers:verbatim} does not drop in {side}: in Keras 3, training=False in the call "
                "of an earlier layer, such as a frozen base, stays in force for the later ones"
            )
            fix = (
                "Leave that argument out: trainable=False freezes BatchNorm too. Or match the port."
            )
            return Finding(
                "dropout_switched_off", words, fix, layers=info.dropout_switched_off, side=side
            )
    return None


def _site_cause(name: str, sites: Pair[DropoutSite]) -> Finding | None:
    rates = sites.map(lambda site: site.rate)
    sizes = sites.map(lambda site: site.size)
    masks = sites.reference.draws == sites.candidate.draws == "mask"
    if masks and not same_constant(*rates):
        fix = "Both frameworks take the share that is dropped."
        return Finding("dropout_rate", "the rate of {site} is {rates}", fix, site=name, rates=rates)
    if masks and sites.reference.broadcast != sites.candidate.broadcast:
        return _axis_cause(name, sites.map(lambda site: site.broadcast))
    if sizes.reference != sizes.candidate and not sites.reference.in_attention:  # Its heads differ.
        words = "{site} draws {sizes} values a sample"
        fix = "Put it on the same side of any pooling."
        return Finding("dropout_place", words, fix, site=name, sizes=sizes)
    return None


def _axis_cause(name: str, masks: Pair[str]) -> Finding:
    def described(mask: str) -> str:
        if set(mask.split("x")) == {"1"}:
            return "one draw for a whole sample"
        return f"{mask} draws for a sample" if mask else "a draw for each value"

    words = "{site} drops along other axes: its mask is {masks}"
    fix = (
        "nn.Dropout is Keras's Dropout. Dropout1d on N, C, T and Dropout2d on N, C, H, W are its "
        "SpatialDropout; Dropout1d on N, C drops whole samples."
    )
    return Finding("dropout_axis", words, fix, site=name, masks=masks.map(described))
