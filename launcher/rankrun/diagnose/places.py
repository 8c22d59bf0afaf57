"""Names a rank's place in neuronx-distributed's grid, which is how its user thinks of it."""

from dataclasses import replace

from rankrun_preflight.findings import Finding
from rankrun_preflight.neuron.layout import Layout

_MAX_RANKS = 4


def with_places(finding: Finding, layout: Layout) -> Finding:
    ranks = finding.ranks if len(finding.ranks) <= _MAX_RANKS else ()
    rows = [f"rank {rank} is {place}" for rank in ranks if (place := layout.place_of(rank))]
    return replace(finding, message="\n".join([finding.message, "", *rows])) if rows else finding
