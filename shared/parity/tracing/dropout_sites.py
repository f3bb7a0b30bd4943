"""Gives the candidate's dropout sites the reference's names, so that both get the same masks."""

from collections.abc import Iterator
from dataclasses import replace

from twinrun.shared.model.description import Description, DropoutSite


def aligned(reference: Description, candidate: Description) -> Description:
    """The candidate's description, with its dropout matched to the reference's.

    A port has to put in front of a recurrent layer the dropout that Keras has inside it. Such a
    site is switched off along with Keras's.
    """
    known = {site.name for site in reference.dropouts}
    fused = dict(candidate.fused_dropout)
    renamed = _named_by_rate(reference.dropouts, candidate.dropouts)
    sites = []
    for site in _match_stochastic_depth(reference.dropouts, renamed):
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
        expected, actual = (
            sorted((s for s in each if s.input.sources == place), key=lambda s: (s.rate, s.size))
            for each in (reference, sites)
        )
        if {site.name for site in expected} == {site.name for site in actual}:
            names |= {own.name: other.name for own, other in zip(actual, expected, strict=True)}
    return [replace(site, name=names.get(site.name, site.name)) for site in sites]


def _match_stochastic_depth(
    reference: list[DropoutSite], sites: list[DropoutSite]
) -> Iterator[DropoutSite]:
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
