"""From columns of the sheet to the terms of a regression, refusing what cannot be tested."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from bayesops import InputError
from bayesops._toolkit import listed
from bayesops.deconvolution.io import names_subjects

_FEWEST_IN_A_GROUP, _FEWEST_DEGREES = 2, 2  # with fewer, the variation within groups is unknown
_FEWEST_SUBJECTS = 3  # two leave one degree of freedom
# So many labels, with so few samples each, would use up the data if each had a term of its own.
_MANY_LABELS, _FEW_SAMPLES = 6, 4


@dataclass(frozen=True, eq=False)
class Contrasts:
    values: pd.Series  # by sample: the column that is tested. Its first category is the baseline.
    names: list[str]  # of each contrast, as "treated vs control" or "per unit of age"
    tested: np.ndarray  # (samples, contrasts): a group's indicator, or the centred quantity
    adjusted: np.ndarray  # (samples, terms), centred
    subjects: np.ndarray | None = None  # (samples,): codes from 0, if a subject has several samples

    @property
    def is_grouped(self) -> bool:
        return isinstance(self.values.dtype, pd.CategoricalDtype)

    @property
    def members(self) -> tuple[np.ndarray, np.ndarray]:
        """(samples, contrasts) twice: 1 in the baseline, and in the group. A quantity has all."""
        ones = np.ones_like(self.tested)
        if not self.is_grouped:
            return ones, ones
        return ones - self.tested.sum(axis=1, keepdims=True), self.tested

    def means(self, values: np.ndarray) -> list[np.ndarray]:
        """Of values (rows, samples), over each of the `members`: (rows, contrasts) twice."""
        return [values @ members / members.sum(axis=0) for members in self.members]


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


def _is_nested(labels: pd.Series, values: pd.Series) -> bool:
    """Whether each label has only one of the values."""
    return bool(values.groupby(labels, observed=True).nunique().max() == 1)


def find_subject(table: pd.DataFrame) -> str | None:
    """The covariate that names the subjects, if any does. The first column is the tested one."""
    values, ranks = table.iloc[:, 0], {}
    for name, labels in table.iloc[:, 1:].select_dtypes("category").items():
        is_named, count = names_subjects(str(name)), labels.nunique()
        are_small = count >= _MANY_LABELS and len(labels) <= _FEW_SAMPLES * count
        is_nested = _is_nested(labels, values) and count > values.nunique()
        if count >= _FEWEST_SUBJECTS and (is_named or are_small or is_nested):
            ranks[str(name)] = is_named, count
    return max(ranks, key=ranks.__getitem__, default=None)


def _subject_codes(
    labels: pd.Series, values: pd.Series, design: np.ndarray, sheet: str
) -> np.ndarray | None:
    """`design` has all terms but the constant."""
    codes, count = pd.factorize(labels)[0], labels.nunique()
    if count == len(labels):
        return None
    if isinstance(values.dtype, pd.CategoricalDtype):
        in_groups = labels.groupby(values, observed=True).nunique()
        if len(small := in_groups.index[in_groups < _FEWEST_IN_A_GROUP]):
            raise InputError(
                f"{sheet}: under {values.name!r}, the group(s) {listed(small)} have only one "
                f"{labels.name!r}, so the two cannot be told apart. A group needs at least "
                f"{_FEWEST_IN_A_GROUP}: add some, or merge groups."
            )
    standard = (design - design.mean(axis=0)) / design.std(axis=0)
    within = standard - pd.DataFrame(standard).groupby(codes).transform("mean").to_numpy()
    between = design.shape[1] - np.linalg.matrix_rank(within, tol=1e-8)
    if count < (needed := 1 + between + _FEWEST_DEGREES):
        raise InputError(
            f"{sheet}: this comparison needs at least {needed} subjects, and {labels.name!r} has "
            f"{count}. Add subjects, or adjust for less."
        )
    return codes


def make_contrasts(
    table: pd.DataFrame, baseline: object, sheet: str, subject: str | None = None
) -> Contrasts:
    """The first column is tested, and the others but `subject` are adjusted for. None has gaps."""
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
    for name, column in table.iloc[:, 1:].drop(columns=subject or []).items():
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
    if subject is None:
        return Contrasts(values, names, tested, adjusted)
    codes = _subject_codes(table[subject], values, np.hstack([tested, adjusted]), sheet)
    return Contrasts(values, names, tested, adjusted, codes)
