"""Dropout: what the two sides declare, and the effect of what a check has to switch off."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from twinrun.shared.model.description import Description, DropoutSite, Layer
from twinrun.shared.parity.measures import Cause
from twinrun.shared.parity.sides import Sides, same_constant

EFFECT_FACTOR = 2
"""How far apart the two sides' random effects may be, as root mean squares."""
_MISSING_FIX = (
    "Put dropout in the same places, and pass it the training flag. Lightning's Trainer leaves a "
    "module in eval mode if it finds it so, and so may a train() of your own."
)
_ACCEPT = "accept the difference with parity.accept=[recurrent_dropout]."
_RECURRENT_FIX = (
    "Keras drops the same input features at every time step: put nn.Dropout1d over N, C, T in "
    f"front of the layer, or {_ACCEPT}"
)
_NO_MATCH = f"PyTorch's recurrent layers have none. Take it out of the Keras model, or {_ACCEPT}"


def aligned(reference: Description, candidate: Description) -> Description:
    """A port has to put in front of a recurrent layer the dropout that Keras has inside it.
    Such a site is switched off along with Keras's."""
    known, fused = {site.name for site in reference.dropouts}, dict(candidate.fused_dropout)
    sites = []
    for site in _on_factors(
        reference.dropouts, _named_by_rate(reference.dropouts, candidate.dropouts)
    ):
        fed = [
            layer.name
            for layer in reference.layers
            if layer.settings.get("own dropout") and layer.input.sources == site.input.sources
        ]
        if fed and site.name not in known and not site.fusable:
            fused |= dict.fromkeys(() if site.discarded else fed, site.rate)
            site = replace(site, fusable=True)
        sites.append(site)
    return replace(candidate, dropouts=sites, fused_dropout=fused)


def _named_by_rate(reference: list[DropoutSite], sites: list[DropoutSite]) -> list[DropoutSite]:
    """Sites at one place are numbered as they run, and a port may run them in another order."""
    names: dict[str, str] = {}
    for place in {site.input.sources for site in sites}:
        theirs, ours = (
            sorted((s for s in each if s.input.sources == place), key=lambda s: (s.rate, s.size))
            for each in (reference, sites)
        )
        if {site.name for site in theirs} == {site.name for site in ours}:
            names |= {own.name: other.name for own, other in zip(ours, theirs, strict=True)}
    return [replace(site, name=names.get(site.name, site.name)) for site in sites]


def _on_factors(reference: list[DropoutSite], sites: list[DropoutSite]) -> Iterator[DropoutSite]:
    """Stochastic depth may drop a tensor of ones and multiply by that, which has no place in the
    flow of data. It takes the mask of a site like it; the forward pass shows if that is right."""
    names = {site.name for site in sites}
    free = [site for site in reference if site.broadcast and site.name not in names]
    for site in sites:
        alike = [each for each in free if (each.rate, each.size) == (site.rate, site.size)]
        if alike and not site.input.sources and all(site.name != s.name for s in reference):
            free.remove(alike[0])
            yield alike[0]
        else:
            yield site


def split_otherwise(sides: Sides) -> str | None:
    """Dropout on each of several branches drops what one on their concatenation does."""
    theirs, ours = (_sites(model, fusable=False) for model in (sides.theirs, sides.ours))
    unpaired = [
        [s for n, s in own.items() if n not in other or other[n].size != s.size]
        for own, other in ((theirs, ours), (ours, theirs))
    ]
    every = [*unpaired[0], *unpaired[1]]
    totals = {
        (sum(s.size for s in sites), frozenset(source for s in sites for source in s.input.sources))
        for sites in unpaired
    }
    if len(totals) > 1 or len({s.rate for s in every}) != 1 or any(s.broadcast for s in every):
        return None
    return (
        f"The {every[0].name} is split into other parts on each side, so the masks cannot be "
        "shared. To have it checked, put it on the same side of the concatenation."
    )


def masked_causes(sides: Sides) -> Iterator[Cause]:
    """Of the sites that take shared masks."""
    theirs, ours = (_sites(model, fusable=False) for model in (sides.theirs, sides.ours))
    for name in theirs | ours:
        if name not in theirs or name not in ours:
            words = f"only {sides.their_name if name in theirs else sides.our_name} has {name}"
            yield _discarded(sides, name) or Cause("dropout_missing", words, _MISSING_FIX)
        elif cause := _differing(sides, theirs[name], ours[name]):
            yield cause


def latent_causes(sides: Sides) -> Iterator[tuple[str, Cause]]:
    """With their layers: what shared masks hide, and all that is switched off."""
    fixed = [name for name, s in sides.each() if any(d.fixed_seed for d in s.description.dropouts)]
    if len(fixed) == 1:
        words = f"dropout draws the same mask at every step in {fixed[0]}"
        yield "model", Cause("dropout_seed", words, "Do not set a seed in the forward pass.")
    for cause in masked_causes(sides):
        if cause.kind == "dropout_rate":
            yield "model", cause
    for layer in sides.theirs.layers:
        rates = [model.fused_dropout.get(layer.name, 0.0) for model in (sides.theirs, sides.ours)]
        sites = [_site_before(model, layer.name) for model in (sides.theirs, sides.ours)]
        inside = any(sides.setting(layer.name, "own dropout"))
        if not same_constant(*rates):
            thrown_away = (_discarded(sides, site.name) for site in sites if site)
            words = f"the rate of dropout in or before {layer.name} is {sides.both(*rates)}"
            cause = Cause("dropout_rate", words, "Use the same rate.")
            if inside:
                cause = Cause("recurrent_dropout", words, _RECURRENT_FIX)
            yield layer.name, next(filter(None, thrown_away), cause)
        elif rates[0] and inside:
            for site in (s for s in sites if s and s.broadcast and not _is_per_sequence(s, layer)):
                features = f"1x{layer.shapes['kernel'][0]}"
                masks = [site.broadcast if each is site else features for each in sites]
                yield layer.name, _axis_cause(sides, f"dropout before {layer.name}", *masks)
        elif rates[0]:
            masks = [site.broadcast if site else "" for site in sites]
            if masks[0] != masks[1]:
                yield layer.name, _axis_cause(sides, f"dropout before {layer.name}", *masks)
        kept = [rate or 0.0 for rate in sides.setting(layer.name, "recurrent dropout")]
        if not same_constant(*kept):
            words = f"the recurrent_dropout of {layer.name} is {sides.both(*kept)}"
            yield layer.name, Cause("recurrent_dropout", words, _NO_MATCH)


def doubts(sides: Sides) -> Iterator[Cause]:
    """Keras's recurrent layers keep one mask for a sequence, and most ports draw one a step."""
    for layer in sides.theirs.layers:
        pair = zip(
            (sides.theirs, sides.ours), sides.setting(layer.name, "own dropout"), strict=True
        )
        outside = [model for model, own in pair if not own and model.fused_dropout.get(layer.name)]
        if len(outside) == 1 and any(sides.setting(layer.name, "own dropout")):
            site = _site_before(outside[0], layer.name)
            if not (site and site.broadcast):
                words = f"Keras's dropout in {layer.name} has one mask for all time steps"
                fix = "The port draws one for each; nn.Dropout1d over N, C, T does as Keras does."
                yield Cause("recurrent_dropout", words, fix)


def _is_per_sequence(site: DropoutSite, layer: Layer) -> bool:
    return site.broadcast.split("x")[0] == "1" and site.size == layer.shapes["kernel"][0]


def evaluation_causes(sides: Sides) -> list[Cause]:
    return [
        Cause(
            "dropout_in_evaluation",
            f"dropout is left on in evaluation in {name} ({', '.join(rates)})",
            "Pass the training flag on: F.dropout(x, p, training=self.training).",
        )
        for name, info in sides.each()
        if (rates := info.description.dropout_in_evaluation)
    ]


def has_the_same_masks(sides: Sides) -> bool:
    """Whether all that is switched off can take shared masks on both sides."""
    models = sides.theirs, sides.ours
    in_kernels = (
        layer
        for model in models
        for layer in model.fused_dropout
        if not _site_before(model, layer) or any(sides.setting(layer, "own dropout"))
    )
    theirs, ours = (_sites(model, fusable=True) for model in models)
    return theirs.keys() == ours.keys() and not any(in_kernels)


def effect(off: np.ndarray, on: np.ndarray) -> float:
    """By how much dropout moves the outputs. `on` has those of several passes."""
    return float(np.sqrt(np.mean((on - off) ** 2)))


def _sites(model: Description, *, fusable: bool) -> dict[str, DropoutSite]:
    return {s.name: s for s in model.dropouts if s.fusable == fusable and not s.discarded}


def _site_before(model: Description, name: str) -> DropoutSite | None:
    layer = model.layer(name)
    sites = (site for site in model.dropouts if site.fusable)
    return next((s for s in sites if layer and s.input.sources == layer.input.sources), None)


def _discarded(sides: Sides, name: str) -> Cause | None:
    for side, info in sides.each():
        if any(site.discarded and site.name == name for site in info.description.dropouts):
            words = f"the result of {name} is thrown away in {side}"
            return Cause("dropout_discarded", words, "Go on with its result: x = dropout(x).")
    return None


def _differing(sides: Sides, theirs: DropoutSite, ours: DropoutSite) -> Cause | None:
    if not same_constant(theirs.rate, ours.rate):
        words = f"the rate of {theirs.name} is {sides.both(theirs.rate, ours.rate)}"
        return Cause("dropout_rate", words, "Both frameworks take the share that is dropped.")
    if theirs.broadcast != ours.broadcast:
        return _axis_cause(sides, theirs.name, theirs.broadcast, ours.broadcast)
    if theirs.size != ours.size:
        words = f"{theirs.name} draws {sides.both(theirs.size, ours.size)} values a sample"
        return Cause("dropout_place", words, "Put it on the same side of any pooling.")
    return None


def _axis_cause(sides: Sides, name: str, *masks: str) -> Cause:
    def described(mask: str) -> str:
        if set(mask.split("x")) == {"1"}:
            return "one draw for a whole sample"
        return f"{mask} draws for a sample" if mask else "a draw for each value"

    return Cause(
        "dropout_axis",
        f"{name} drops along other axes: its mask is {sides.both(*map(described, masks))}",
        "nn.Dropout is Keras's Dropout. Dropout1d on N, C, T and Dropout2d on N, C, H, W are its "
        "SpatialDropout; Dropout1d on N, C drops whole samples.",
    )
