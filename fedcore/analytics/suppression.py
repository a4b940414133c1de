"""Which cells of a table to hide, so that no small count can be read or worked out from totals.

A count is small if it is above 0 and below `least`. Further cells are hidden with it, until another
table fits all that is shown. Sites apply this to what they send, and a study to what it shows.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from fedcore.analytics.arrays import Flags, Integers


def is_small(counts: ArrayLike, least: int) -> Flags:
    return (np.asarray(counts) > 0) & (np.asarray(counts) < least)


def completed(counts: Integers, hidden: Flags, least: int) -> Flags:
    """For cells whose total is shown: `hidden`, and the smallest others until it holds two that
    are not empty and `least` rows. If that cannot be, all."""
    hidden = hidden.copy()
    while hidden.any() and (np.count_nonzero(counts[hidden]) < 2 or counts[hidden].sum() < least):
        if not len(shown := np.flatnonzero(~hidden & (counts > 0))):
            return np.ones_like(hidden)
        hidden[shown[counts[shown].argmin()]] = True
    return hidden


def hidden_in_line(counts: Integers, least: int) -> Flags:
    return completed(counts, is_small(counts, least), least)


def hidden_in_table(counts: Integers, hidden_strata: Flags, least: int) -> Flags:
    """For counts by stratum and category, whose totals by category are shown as `hidden_in_line`
    allows. What is hidden is a block of whole rows and columns, within which counts could move."""
    merged = np.vstack([counts[~hidden_strata], counts[hidden_strata].sum(0)])
    small = is_small(merged, least)
    strata, categories = small.sum(1) > 0, small.sum(0) > 0
    for stratum, category in np.argwhere(small):
        categories = completed(merged[stratum], categories, least)
        strata = completed(merged[:, category], strata, least)
        if merged[stratum].sum() < least:  # It cannot grow, so it must be able to shrink.
            strata = completed(merged.sum(1) - merged[:, category], strata, 1)
    hidden = np.ones(counts.shape, bool)
    hidden[~hidden_strata] = np.outer(strata, categories)[:-1]
    return hidden | hidden_in_line(counts.sum(0), least)


def hidden_means(counts: Integers, unusual: Integers, hidden_strata: Flags, least: int) -> Flags:
    """For the figures of a number in all rows, and then in each stratum. `unusual` rows are those
    without the commonest value: if they are few, the mean counts them."""
    telling = is_small(counts, least) | (is_small(unusual, least) & (2 * unusual <= counts))
    strata = completed(unusual[1:], telling[1:] | (hidden_strata & (counts[1:] > 0)), least)
    return np.append(telling[0], strata | hidden_strata | telling[0])


def shown_quantiles(counts: Integers, shares: Sequence[float], least: int) -> Flags:
    """Whether half of `least` rows lie beyond each quantile, which so is nobody's extreme value."""
    beyond = counts[:, None] * np.minimum(shares, 1 - np.array(shares))
    shown: Flags = (counts[:, None] > 0) & ((least <= 1) | (2 * beyond >= least))
    return shown


def hidden_counts(counts: Integers, hidden_strata: Flags, least: int) -> Flags:
    """For counts by category in all rows, and then in each stratum."""
    overall = hidden_in_line(counts[0], least)
    strata = hidden_in_table(counts[1:], hidden_strata, least)
    hidden: Flags = np.vstack([overall, strata | overall])
    return hidden
