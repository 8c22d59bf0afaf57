"""The memory of a stretch of the forward pass and of its backward pass, and how stretches combine."""

from functools import reduce
from typing import NamedTuple

from ..terms import Terms, fullest

NOTHING = Terms()


class Cost(NamedTuple):
    """Each field is counted from what was allocated before the stretch's forward pass began."""

    kept: Terms = NOTHING  # from its forward pass until its backward pass
    forward: Terms = NOTHING  # the peak of its forward pass
    backward: Terms = NOTHING  # the peak of its backward pass, with what it still keeps
    left: Terms = NOTHING  # after its backward pass: new gradients
    working: Terms = NOTHING  # the peak of a forward pass that keeps nothing

    def then(self, later: "Cost") -> "Cost":
        return Cost(
            kept=self.kept.plus(later.kept),
            forward=fullest(self.forward, self.kept.plus(later.forward)),
            backward=fullest(self.kept.plus(later.backward), later.left.plus(self.backward)),
            left=self.left.plus(later.left),
            working=fullest(self.working, later.working),
        )

    def plus(self, other: "Cost") -> "Cost":
        """Two parts of one stretch, which peak together."""
        return Cost(*map(Terms.plus, self, other))

    def repeated(self, times: int) -> "Cost":
        """Memory changes by the same amount at each repeat, so it peaks in the first or the last."""
        if times == 0:
            return Cost()
        kept, left = self.kept.times(times - 1), self.left.times(times - 1)
        return Cost(
            kept=kept.plus(self.kept),
            forward=kept.plus(self.forward),
            backward=fullest(kept, left).plus(self.backward),
            left=left.plus(self.left),
            working=self.working,
        )

    def beside(self, forward: Terms = NOTHING, backward: Terms = NOTHING) -> "Cost":
        """With something else alive for as long as each pass lasts."""
        return self._replace(
            forward=self.forward.plus(forward),
            backward=self.backward.plus(backward),
            working=self.working.plus(forward),
        )


def chain(*stretches: Cost) -> Cost:
    return reduce(Cost.then, stretches)


def operation(kept: float = 0, working: float = 0, backward: float = 0) -> Cost:
    """One without weights. `working` counts its inputs and outputs; `backward` comes on top of `kept`."""
    return Cost(
        kept=Terms(activations=int(kept)),
        forward=Terms(activations=int(max(kept, working))),
        backward=Terms(activations=int(kept + backward)),
        working=Terms(activations=int(working)),
    )
