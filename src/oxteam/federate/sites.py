"""Signs that sites mean different things by one column: another unit, or another spelling of its categories."""

import itertools
from collections.abc import Mapping

Moments = tuple[float, float]  # a mean and a standard deviation

_APART = 4  # standard deviations between the means, as between Celsius and Fahrenheit
_UNIT = 1.9  # a factor on both the mean and the spread; pounds and inches give over 2
_SPREAD = 10  # on the spread alone, for a quantity whose mean is near zero


def numbers_disagree(column: str, site: str, own: Moments, others: Moments) -> list[str]:
    (small, narrow), (large, wide) = sorted((own, others), key=lambda moments: moments[1])
    is_scaled = abs(small) > narrow / 2 and small * large > _UNIT * small**2 and wide > _UNIT * narrow
    if not (is_scaled or abs(large - small) > _APART * wide or wide > _SPREAD * narrow > 0):
        return []
    return [
        f"The column {column!r} has a mean of {own[0]:.4g} (sd {own[1]:.3g}) at {site}, but {others[0]:.4g} "
        f"(sd {others[1]:.3g}) at the other sites. Check that all use the same unit."
    ]


def categories_disagree(column: str, by_site: Mapping[str, set[str]]) -> list[str]:
    for (one, ours), (other, theirs) in itertools.combinations(by_site.items(), 2):
        if (fewer := min(len(ours), len(theirs))) > 1 and 2 * len(ours & theirs) < fewer + (
            len(ours) == len(theirs) == 2
        ):
            return [
                f"The column {column!r} has mostly other categories at {one} than at {other}. Check that they are "
                "spelt alike, and not M and F at one, and male and female at the other."
            ]
    return []
