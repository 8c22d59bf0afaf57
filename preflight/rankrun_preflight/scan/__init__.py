"""Finds rank divergence in Python source, without importing or running it.

Each function is interpreted once for four sample ranks side by side, as lanes. A branch on the rank switches
lanes off, and a collective that only some lanes reach, with no partner on the others, is a finding.

Start at `scanning`. `program` summarises each function by running `statements`, `expressions` and `calls`
on a `frame`. They compute `values` and emit `events`, and `suspects` keeps the events that lack a partner.
"""

CODES = {
    "divergent-branch": "Only some ranks reach a collective",
    "divergent-exit": "Some ranks leave ahead of a collective",
    "divergent-loop": "Ranks run a loop with a collective a different number of times",
    "divergent-handler": "A rank that swallows an error skips a collective",
    "divergent-order": "Ranks issue collectives in different orders",
    "source-unreadable": "A file could not be scanned",
}
