"""From columns of the sheet to the terms of a regression, refusing what cannot be tested."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from bayesops import InputError
from bayesops._toolkit import listed

_FEWEST_IN_A_GROUP, _FEWEST_DEGREES = 2, 2  # with fewer, the variation within groups is unknown


@dataclass(frozen=True, eq=False)
class Contrasts:
    values: pd.Series  # by sample: the column that is tested. Its first category is the baseline.
    names: list[str]  # of each contrast, as "treated vs control" or "per unit of age"
    tested: np.ndarray  # (samples, contrasts): a group's indicator, or the centred quantity
    adjusted: np.ndarray  # (samples, terms), centred

    @property
    def is_grouped(self) -> bool:
        return isinstance(self.values.dtype, pd.CategoricalDtype)


def _terms(column: pd.Series) -> np.ndarray:
    if isinstance(column.dtype, pd.CategoricalDtype):
        return pd.get_dummies(column, drop_first=True).to_numpy(float)
    return (column - column.mean()).to_numpy()[:, None]


def _with_baseline(groups: pd.Series, baseline: object) -> pd.Series:
    if not isinstance(groups.dtype, pd.CategoricalDtype):
        raise InputError(f"{groups.name!r} is a quantity, so drop --baseline (baseline=).")
    levels = list(groups.cat.categories)
    first = [level for level in levels if level.casefold() == str(baseline).strip().casefold()]
    if not first:
        raise InputError(
            f"--baseline (baseline=) is {baseline!r}, but the groups under {groups.name!r} are "
            f"{listed(levels, 10)}. Choose one of them."
        )
    return groups.cat.reorder_categories(first + [level for level in levels if level not in first])


def make_contrasts(table: pd.DataFrame, baseline: object, sheet: str) -> Contrasts:
    """The first column is tested, and the others are adjusted for. `table` has no gaps."""
    for name, column in table.items():
        if column.nunique() < 2:
            raise InputError(
                f"{sheet}: {name!r} has {column.nunique()} distinct value(s) among the "
                f"{len(table)} mixtures that have no gap, so nothing can be compared by it. Fill "
                "it in, or choose another column."
            )
    grouped = table.select_dtypes("category")
    table = table.assign(**{name: grouped[name].cat.remove_unused_categories() for name in grouped})
    values = table.iloc[:, 0] if baseline is None else _with_baseline(table.iloc[:, 0], baseline)
    names = [f"per unit of {values.name}"]
    if values.name in grouped:
        sizes = values.value_counts(sort=False)
        if len(small := sizes.index[sizes < _FEWEST_IN_A_GROUP]):
            raise InputError(
                f"{sheet}: under {values.name!r}, only one mixture is in the group(s) "
                f"{listed(small)}. A group needs at least {_FEWEST_IN_A_GROUP}: correct the "
                "spelling, merge groups, or leave those cells empty."
            )
        names = [f"{level} vs {sizes.index[0]}" for level in sizes.index[1:]]

    tested, adjusted = _terms(values), np.empty((len(table), 0))
    for name, column in table.iloc[:, 1:].items():
        terms = _terms(column)
        adjusted = np.hstack([adjusted, (terms - terms.mean(axis=0)) / terms.std(axis=0)])
        design = np.hstack([(tested - tested.mean(axis=0)) / tested.std(axis=0), adjusted])
        if np.linalg.matrix_rank(design, rtol=1e-8) < design.shape[1]:
            raise InputError(
                f"{sheet}: {name!r} cannot be told apart from {values.name!r} and the other "
                "columns, since one follows from the others. Drop it from --adjust (adjust=)."
            )
    if (needed := 1 + tested.shape[1] + adjusted.shape[1] + _FEWEST_DEGREES) > len(table):
        raise InputError(
            f"{sheet}: this comparison needs at least {needed} mixtures, and {len(table)} have "
            "values. Add samples, or adjust for less."
        )
    return Contrasts(values, names, tested, adjusted)
