"""Clean and compare the names of genes, samples, sources and columns."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from bayesops._toolkit import listed
from bayesops.deconvolution.io._human import human_rows
from bayesops.deconvolution.io._notes import Note, counted

_INVISIBLE = re.compile(r"\x1b\[[0-9;]*m|[\x00-\x08\x0e-\x1f\x7f\u00ad\u200b\u2060\ufeff]")
_BREAKS = re.compile(r"[\t-\r\x85\u00a0\u2028\u2029\u202f]+")
_ENSEMBL = re.compile(r"ENS[A-Z]{0,6}[GT]R?\d{6,}")
_FAMILIAR_GENES = frozenset(
    ("ACTB", "GAPDH", "B2M", "TP53", "EEF1A1", "RPLP0", "PTPRC", "COL1A1", "VIM", "A2M", "DPM1")
)
_ACCESSION_VERSION = re.compile(r"^(ens[a-z]*\d+|[nx][mr]_\d+)\.\d+(?:_\d+)?")
_DATE = re.compile(
    r"(?i)\d{1,2}[-./ ]+(MONTH)[a-z]*\.?([-./ ]+\d{2,4})?|(MONTH)[-/ ]\d\d"
    r"|\d{4}-\d\d-\d\d([ T][\d:]+)?|\d{1,2}[/.]\d{1,2}[/.]\d{2,4}".replace(
        "MONTH", "feb|mar|mrz|mär|apr|sep|oct|okt|nov|dec|dez"
    )
)
_SUMMARY_ROWS = frozenset(
    """n_unmapped n_multimapping n_nofeature n_ambiguous no_feature ambiguous too_low_aqual
    not_aligned alignment_not_unique total totals total: sum mean average""".split()  # noqa: SIM905
) | {"grand total", "", "-", "#n/a", "#name?", "#ref!", "#value!"}
_BAM_SUFFIX = re.compile(
    r"(?i)([._-]?Aligned|[._-](sortedByCoord|out|sorted|sort|markdup|dedup))*\.(bam|sam|cram)$"
)


class Rule(NamedTuple):
    """A way to match names that are not equal: they match if they have a key in common."""

    description: str
    key: Callable[[str], str]  # of a wanted name
    available_keys: Callable[[str], Iterable[str]] | None = None  # by default, just its `key`


def clean(label: object) -> str:
    """The label as text, with composed accents and no padding or invisible characters."""
    text = str(label)
    if not (text.isascii() and text.isprintable()):
        text = unicodedata.normalize("NFC", _BREAKS.sub(" ", _INVISIBLE.sub("", text)))
    return text.strip()


def column_key(header: str) -> str:
    """A header without its case, spaces and punctuation."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", header).casefold())


def source_key(name: str) -> str:
    """What two spellings of one source share: `T cell`, `t_cell` and `TCell` have one key."""
    return re.sub(r"[\s_]+", "", unicodedata.normalize("NFKC", clean(name)).casefold()).rstrip(".")


def r_name(name: str) -> str:
    """The name as R's `make.names` rewrites it."""
    return re.sub(r"[^\w.]", ".", name if re.match(r"[^\W\d_]|\.(?!\d)", name) else f"X{name}")


def is_bam(name: str) -> bool:
    return name.lower().endswith((".bam", ".sam", ".cram"))


def bam_stem(name: str) -> str:
    """The sample that an alignment's path stands for; other names come back unchanged."""
    if not is_bam(name):
        return name
    parts = re.split(r"[/\\]", _BAM_SUFFIX.sub("", name))
    return next((part for part in reversed(parts) if part.strip(".")), name)


def is_ensembl(label: str) -> bool:
    return _ENSEMBL.match(label) is not None


def is_summary_row(label: str) -> bool:
    """Whether a row is a count of unassigned reads, a total, or without an id."""
    label = label.lower()
    return label in _SUMMARY_ROWS or label.startswith(("__", "x__"))


def are_genes(labels: Sequence[str]) -> bool:
    """Whether the labels are plainly gene ids. Unfamiliar ids give False."""
    start = labels[:100]
    if 2 * sum(map(is_ensembl, start)) > len(start):
        return True
    return len(_FAMILIAR_GENES.intersection(map(str.upper, labels))) >= 3


def may_be_id(label: str) -> bool:
    """Whether the label is written like the id of a gene or sample, and not like a word."""
    code = label.isascii() and (label.isupper() or any(map(str.isdigit, label)))
    return (code and " " not in label) or label.upper() in _FAMILIAR_GENES


def date_notes(genes: Sequence[str]) -> list[Note]:
    """Report the gene symbols that a spreadsheet took for dates."""
    genes = list(dict.fromkeys(genes))
    dates = [gene for gene in genes if _DATE.fullmatch(gene)]
    numbers = [gene for gene in genes if gene.isascii() and gene.isdigit()]
    if len(numbers) < len(genes) / 100:  # among symbols, these are dates shown as day numbers
        dates += [gene for gene in numbers if len(gene) == 5 and "36000" < gene < "55000"]
    text = (
        f"A spreadsheet turned gene symbols into dates, in {counted(len(dates), 'id')} "
        f"({listed(dates)}). Symbols such as MARCH1 and MARC1 cannot be told apart again, so "
        "these stay as they are."
    )
    return [Note(text)] if dates else []


def match_labels(
    wanted: Sequence[str],
    available: Sequence[str],
    rules: Sequence[Rule],
    noun: str,
) -> tuple[np.ndarray, list[Note]]:
    """Match exactly, then by each rule in turn where it pairs one name with one name.

    Returns each wanted name's position in `available`, or -1, and a note for each rule that helped.
    """
    exact = {label: at for at, label in reversed(list(enumerate(available)))}
    found = {label: exact[label] for label in wanted if label in exact}
    notes = []
    for rule in rules:
        unmatched = [label for label in dict.fromkeys(wanted) if label not in found]
        if not unmatched:
            break
        taken = set(found.values())
        free = {label: at for label, at in exact.items() if at not in taken}
        if pairs := _unique_pairs(unmatched, free, rule):
            label, at = next(iter(pairs.items()))
            example = f"such as {listed([label])} with {listed([available[at]])}"
            matched = f"Matched {counted(len(pairs), noun)} {rule.description}"
            notes.append(Note(f"{matched}, {example}."))
        found |= pairs
    return np.array([found.get(label, -1) for label in wanted], dtype=np.intp), notes


def _unique_pairs(wanted: list[str], available: dict[str, int], rule: Rule) -> dict[str, int]:
    """The wanted names that fit one available name, which no other wanted name fits."""
    wanted_by_key = defaultdict(list)
    for label in wanted:
        wanted_by_key[rule.key(label)].append(label)
    positions_by_key = defaultdict(set)
    for label, at in available.items():
        for key in rule.available_keys(label) if rule.available_keys else (rule.key(label),):
            if key in wanted_by_key:
                positions_by_key[key].add(at)
    wanted_by_position: dict[int, list[str]] = defaultdict(list)
    for key, positions in positions_by_key.items():
        if len(positions) == 1:
            wanted_by_position[positions.pop()] += wanted_by_key[key]
    return {labels[0]: at for at, labels in wanted_by_position.items() if len(labels) == 1}


def _unversioned(gene: str) -> str:
    # `_PAR_Y` stays, so that a gene's copy on Y never stands in for the gene.
    return _ACCESSION_VERSION.sub(r"\1", gene.casefold())


def _first_field(gene: str) -> str:
    return _unversioned(gene.partition("|")[0])


def _without_suffix(gene: str) -> str:
    return re.sub(r"\.\d+$", "", gene)


def one_side_rules(description: str, rewrite: Callable[[str], str]) -> list[Rule]:
    """Rules under which one name is the other rewritten, and not merely rewritten alike."""
    return [
        Rule(description, rewrite, lambda label: (label,)),
        Rule(description, str, lambda label: (rewrite(label),)),
    ]


_GENE_RULES: list[Rule] = [
    Rule("by ignoring letter case", str.casefold),
    Rule("by ignoring version suffixes", _unversioned),
    Rule("by the part before '|'", _first_field),
    # AL627309.1 and AL627309.6 are different genes.
    *one_side_rules("by ignoring version suffixes", _without_suffix),
    *one_side_rules("as R rewrites names", r_name),
]


match_ids = partial(match_labels, rules=_GENE_RULES, noun="gene id")


def _same_human_gene(wanted: list[str], available: list[str]) -> Rule:
    sought, offered = (
        {label: str(row) for label, row in zip(labels, human_rows(labels), strict=True) if row >= 0}
        for labels in (wanted, available)
    )
    return Rule(
        "as other ids of the same human genes",
        lambda label: sought.get(label, ""),
        lambda label: [offered[label]] if label in offered else [],
    )


def match_genes(wanted: Iterable[str], available: Iterable[str]) -> tuple[np.ndarray, list[str]]:
    """Find each wanted gene among the available ones.

    Exact matches come first. The rest are matched by ignoring letter case, version suffixes and
    R's rewriting of names, and then as the symbols, Ensembl ids and Entrez ids of one human gene,
    wherever that pairs one id with one id.

    Returns
    -------
    positions
        For each wanted id, its position in `available`, or -1.
    notes
        Sentences that report the inexact matches.
    """
    sought, offered = [*map(str, wanted)], [*map(str, available)]
    positions, notes = match_ids(sought, offered)
    if (positions < 0).any():
        rules = [*_GENE_RULES, _same_human_gene(sought, offered)]
        positions, notes = match_labels(sought, offered, rules, "gene id")
    return positions, [*notes]
