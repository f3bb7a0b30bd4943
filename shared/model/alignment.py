"""Gives a PyTorch model's outputs, loose weights and random draws the Keras model's names."""

import math
from dataclasses import replace

from twinrun.shared.model.description import Description, DropoutSite, Layer, Output, output_name


def aligned(guide: Description, model: Description) -> Description:
    """The description, with all that its own flow of data cannot name taken from the guide."""
    sites = _match_by_size(guide.dropouts, _named_by_rate(guide.dropouts, model.dropouts))
    sites, fused = _in_place_of_own_dropout(guide, model, sites)
    partners = {site.name: site for site in guide.dropouts}
    sites = [_following(site, partners.get(site.name)) for site in sites]
    outputs = _matched_outputs(guide.outputs, model.outputs)
    return replace(
        model,
        layers=_matched_weights(guide.layers, model.layers),
        dropouts=sites,
        fused_dropout=fused,
        outputs=outputs,
    )


def names_in_order(guide: Description, model: Description) -> dict[str, str]:
    """By own name, the guide's names for layers that have its shapes in other places.

    Empty if the names pair as they are, or cannot. A loop in a graph hides the flow of data.
    """
    wanted, found = (sorted(each.layers, key=lambda x: x.signature) for each in (guide, model))
    if [x.signature for x in wanted] != [x.signature for x in found]:
        return {}
    if all((other := guide.layer(x.name)) and other.signature == x.signature for x in found):
        return {}
    if {x.own_name for x in wanted} == {x.own_name for x in found}:  # As in a resumed run.
        return {x.own_name: x.name for x in wanted}
    return {own.own_name: other.name for own, other in zip(found, wanted, strict=True)}


def _following(site: DropoutSite, partner: DropoutSite | None) -> DropoutSite:
    if not partner:
        return site
    return replace(site, mirrored=_is_mirrored(site, partner), keras_shape=partner.keras_shape)


def _is_mirrored(site: DropoutSite, partner: DropoutSite) -> bool:
    """Whether one switches at t and the other at 1 - t, as `u < 0.9` and a rate of 0.1 do."""
    if site.draws == partner.draws == "mask":
        return partner.mirrored
    known = [found for each in (site, partner) if (found := each.threshold or each.rate)]
    if len(known) == 2:
        opposite = math.isclose(sum(known), 1, rel_tol=1e-6) and known[0] != known[1]
    else:  # The other is `floor(keep + u)`, which switches at its rate.
        opposite = any(each.threshold and each.threshold > 0.5 for each in (site, partner))
    return partner.mirrored != opposite


def _matched_outputs(expected: list[Output], outputs: list[Output]) -> list[Output]:
    """In the model's order. Pairs by key, then by the layers that they come from, then by size."""

    def size(output: Output) -> int:
        return math.prod(output.shape)

    def is_in_parts(whole: Output, others: list[Output]) -> bool:
        """Such an output has no partner, and is compared through the loss."""
        parts = [each for each in others if set(each.flow.sources) <= set(whole.flow.sources)]
        return len(parts) > 1 and sum(map(size, parts)) == size(whole)

    names: dict[int, str] = {}
    for alike in (
        lambda a, b: a.own_name == b.own_name and not b.own_name.isdecimal(),
        lambda a, b: a.flow == b.flow and size(a) == size(b),
        lambda a, b: a.flow.sources == b.flow.sources and size(a) == size(b),
        lambda a, b: size(a) == size(b),
        lambda a, b: not (is_in_parts(a, outputs) or is_in_parts(b, expected)),
    ):
        for wanted in (each for each in expected if each.name not in names.values()):
            free = (i for i, each in enumerate(outputs) if i not in names and alike(wanted, each))
            if (index := next(free, None)) is not None:
                names[index] = wanted.name
    spare = (output_name(index) for index in range(len(expected), len(expected) + len(outputs)))
    return [
        replace(each, name=names.get(index) or next(spare)) for index, each in enumerate(outputs)
    ]


def _matched_weights(expected: list[Layer], layers: list[Layer]) -> list[Layer]:
    """Loose weights are numbered as they are declared, and a port may declare them otherwise."""

    def by_place(every: list[Layer]) -> list[Layer]:
        loose = (layer for layer in every if layer.kind == "weight")
        return sorted(loose, key=lambda layer: (layer.signature, layer.applied_to))

    wanted, found = by_place(expected), by_place(layers)
    places = [[(x.signature, x.applied_to) for x in each] for each in (wanted, found)]
    if places[0] != places[1] or not all(layer.name.startswith("weight_") for layer in found):
        return layers
    names = {own.name: other.name for own, other in zip(found, wanted, strict=True)}
    return [replace(layer, name=names.get(layer.name, layer.name)) for layer in layers]


def _in_place_of_own_dropout(
    guide: Description, model: Description, sites: list[DropoutSite]
) -> tuple[list[DropoutSite], dict[str, float]]:
    """A port has to put in front of a recurrent layer the dropout that Keras has inside it. A
    check switches such a site off along with Keras's. Returns the sites and the fused dropout."""
    known = {site.name for site in guide.dropouts}
    fused = dict(model.fused_dropout)
    marked = []
    for site in sites:
        fed = [
            layer.name
            for layer in guide.layers
            if layer.settings.get("own dropout") and layer.input.sources == site.input.sources
        ]
        if fed and site.name not in known and not site.fusable and site.draws == "mask":
            fused |= dict.fromkeys(() if site.discarded else fed, site.rate)
            site = replace(site, fusable=True)
        marked.append(site)
    return marked, fused


def _named_by_rate(reference: list[DropoutSite], sites: list[DropoutSite]) -> list[DropoutSite]:
    """Sites at one place are numbered as they run, and a port may run them in another order."""

    def place(site: DropoutSite) -> object:
        return site.input.sources if site.draws == "mask" else site.draws

    names: dict[str, str] = {}
    for where in set(map(place, sites)):
        expected, actual = (
            sorted((s for s in each if place(s) == where), key=lambda s: (s.rate, s.size))
            for each in (reference, sites)
        )
        if {site.name for site in expected} == {site.name for site in actual}:
            names |= {own.name: other.name for own, other in zip(actual, expected, strict=True)}
    return [replace(site, name=names.get(site.name, site.name)) for site in sites]


def _match_by_size(reference: list[DropoutSite], sites: list[DropoutSite]) -> list[DropoutSite]:
    """Stochastic depth may be a dropout, a dropped tensor of ones, or a uniform draw. A site with
    no place in the flow of data takes the values of one like it. The forward pass shows if that
    is right."""
    names = {site.name for site in sites}
    free = [site for site in reference if site.name not in names]
    matched = []
    for site in sites:

        def alike(other: DropoutSite, site: DropoutSite = site) -> bool:
            if {site.draws, other.draws} == {"mask", "uniform"}:
                return site.size == other.size
            same = (other.rate, other.size) == (site.rate, site.size)
            return same and bool(other.broadcast) and not site.input.sources

        if all(site.name != each.name for each in reference) and (
            other := next(filter(alike, free), None)
        ):
            free.remove(other)
            site = other if site.draws == other.draws else replace(site, name=other.name)
        matched.append(site)
    return matched
