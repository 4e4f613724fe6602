"""Times one decoding step of a program that offers only whole calls."""

from collections.abc import Callable
from typing import NamedTuple

from disco_kernels.timing import Race

SHORT = 2  # the second token may pay for setting up the loop


class Step(NamedTuple):
    """A contender whose time is a long call's less a short call's, over the ``count`` tokens between them."""

    generate: Callable[[int], object]  # takes the number of new tokens
    count: int

    def __call__(self, more=0):
        return self.generate(SHORT + more)


class StepRace(Race):
    """Takes the difference within each round, so that a ratio of steps has an interval like any other."""

    def _time(self, run):
        if not isinstance(run, Step):
            return super()._time(run)
        return (super()._time(lambda: run(run.count)) - super()._time(run)) / run.count
