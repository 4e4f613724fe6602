"""Seeded, stratified choice of a share of some keys."""

import random
from collections import defaultdict
from collections.abc import Mapping


def choose_share(categories: Mapping[str, str | None], fraction: float, rng: random.Random) -> set[str]:
    """Picks `fraction` of the keys, and that share of each category to within one key.

    Of two or more keys, at least one is picked and at least one is left.
    """
    size = len(categories)
    if size < 2:
        return set(categories) if fraction >= 0.5 else set()
    wanted = min(max(round(fraction * size), 1), size - 1)
    strata = defaultdict(list)
    for key in sorted(categories):  # sorted, so that the order of a file's rows does not matter
        strata[categories[key]].append(key)
    chosen: set[str] = set()
    seen = 0
    for keys in rng.sample(list(strata.values()), len(strata)):
        # Rounding the running total keeps many small categories from all rounding the same way.
        seen += len(keys)
        chosen.update(rng.sample(keys, seen * wanted // size - len(chosen)))
    return chosen
