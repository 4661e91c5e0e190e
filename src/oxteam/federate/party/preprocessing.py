"""From a block's columns to a matrix. All the block's holders preprocess it alike, from pooled statistics."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial

import numpy as np
from scipy import sparse

from oxteam.errors import UserError, some
from oxteam.federate import privacy, sites
from oxteam.federate.job import FederationJob
from oxteam.federate.keys import decrypt_name, derive, encrypt_name
from oxteam.federate.layout import MAX_CATEGORIES, NUMBERS, TEXT, WORDS, ColumnBlock
from oxteam.federate.learn.binning import MOST_INPUTS, on_grid
from oxteam.federate.learn.problem import Matrix
from oxteam.federate.net.wire import Array
from oxteam.federate.party.dataset import PartyDataset

_BUCKETS = 64  # under differential privacy categories are hashed into these, as no list of them may leave
_MOST_WORDS = 500
_FEWEST_COMPARED = 10


@dataclass(frozen=True)
class Preprocessor:
    """Numbers are standardised, and a missing one is the mean, with a flag. Categories are one-hot."""

    numbers: dict[str, list[float]]  # mean, deviation, and 1 if there is a flag
    categories: dict[str, list[str]]  # each text column's tokens: its categories or words, or hashes of them
    spans: list[list[int]]
    key: str | None  # in a federation of version 1, turns a shared category into its token
    private: bool
    words: list[str] = field(default_factory=list)  # the columns of free text

    def names(self, dataset: PartyDataset) -> list[str]:
        """Of the inputs, as far as this party knows them."""
        found = [*self.numbers, *(f"{name} is missing" for name, (_, _, flag) in self.numbers.items() if flag)]
        for name in self.categories:
            found += [
                f"{name} = {'(seen elsewhere)' if level is None else level or '(missing)'}"
                for level in self.levels(dataset, name)
            ]
        return found + [str(index) for first, past in self.spans for index in range(first, past)]

    def levels(self, dataset: PartyDataset, name: str) -> list[str | None]:
        """For each token, in this party's spelling. None for a hash of a category that it does not have."""
        own = dataset.categories(name)[1]
        known = {
            _token(name, term, self.key, self.private): term for one in own for term in _terms(one, name in self.words)
        }
        return [known.get(token, None if self.key or self.private else token) for token in self.categories[name]]

    def has_others(self, dataset: PartyDataset, name: str) -> bool:
        return bool(self.unknown_rows(dataset, name).any())

    def unknown_rows(self, dataset: PartyDataset, name: str) -> Array:
        """Those that have none of the column's tokens."""
        return np.diff(self._indicators(dataset, name).indptr) == 0

    def rarest(self, inputs: Matrix, least: int) -> str | None:
        """A column of `matrix` in which some rows, but fewer than `least`, have a level or lack one."""
        having, rows = np.asarray((inputs != 0).sum(axis=0)).ravel()[len(self.numbers) : -1], inputs.shape[0]
        flagged = [(name, 1) for name, (_, _, flag) in self.numbers.items() if flag]
        sizes = [*flagged, *((name, len(tokens)) for name, tokens in self.categories.items())]
        for (name, _), own in zip(
            [*sizes, ("the features", 0)],
            np.split(having, np.cumsum([size for _, size in sizes], dtype=int)),
            strict=True,
        ):
            if any(0 < each < least for each in (*own, *(rows - own), rows - own.sum())):
                return name
        return None

    def tree_inputs(self, dataset: PartyDataset) -> Array:
        """Each number, word or feature as its place on the grid, and each category as its index; NaN for none."""
        if (inputs := len(self.tree_categories())) > MOST_INPUTS:
            raise UserError(
                f"Trees take up to {MOST_INPUTS:,} inputs, and these columns give {inputs:,}. Use --columns."
            )
        self._require_columns(dataset)
        found = [
            on_grid(_numbers(dataset, name), mean, scale)[:, None] for name, (mean, scale, _) in self.numbers.items()
        ]
        for name, tokens in self.categories.items():
            having = self._indicators(dataset, name)
            index = np.where(np.diff(having.indptr), having @ np.arange(len(tokens)), np.nan)
            found.append(on_grid(having.toarray()) if name in self.words else index[:, None])
        return np.hstack([*found, *(on_grid(part.toarray()) for part in self._sparse_parts(dataset))], dtype=np.float32)

    def tree_categories(self) -> Array:
        """For each of `tree_inputs`, its number of categories, or 0 if it is a number."""
        of_text = (
            [0] * len(own) if name in self.words else [max(1, len(own))] for name, own in self.categories.items()
        )
        features = sum(past - first for first, past in self.spans)
        return np.concatenate([[0] * len(self.numbers), *of_text, np.zeros(features)]).astype(np.int32)

    def matrix(self, dataset: PartyDataset) -> Matrix:
        self._require_columns(dataset)
        rows = dataset.table.rows
        values = {name: _numbers(dataset, name) for name in self.numbers}
        dense = [np.nan_to_num((values[name] - mean) / scale) for name, (mean, scale, _) in self.numbers.items()]
        dense = [np.clip(one, -10, 10) for one in dense] if self.private else dense
        dense += [np.isnan(values[name]) for name, (_, _, flag) in self.numbers.items() if flag]
        if not self.categories and not self.spans:
            return np.column_stack([*dense, np.ones(rows)])
        parts = [sparse.csr_array(np.column_stack(dense), dtype=float)] if dense else []
        parts += [*(self._indicators(dataset, name) for name in self.categories), *self._sparse_parts(dataset)]
        return sparse.hstack([*parts, sparse.csr_array(np.ones((rows, 1)))], format="csr")

    def _require_columns(self, dataset: PartyDataset) -> None:
        if missing := [name for name in (*self.numbers, *self.categories) if name not in dataset.columns]:
            raise UserError(f"{dataset.table.source} lacks columns that the model needs: {some(missing)}.")
        if self.spans and dataset.table.sparse is None:
            raise UserError(f"{dataset.table.source} is not in LIBSVM's format, which the model was trained on.")

    def _sparse_parts(self, dataset: PartyDataset) -> Iterator[Matrix]:
        given = dataset.table.sparse
        for first, past in self.spans:
            shape = dataset.table.rows, max(past, given.shape[1])
            yield sparse.csr_array((given.data, given.indices, given.indptr), shape)[:, first:past]

    def _indicators(self, dataset: PartyDataset, name: str) -> Matrix:
        codes, values = dataset.categories(name)
        places = {token: at for at, token in enumerate(self.categories[name])}
        tokens = (
            {_token(name, term, self.key, self.private) for term in _terms(value, name in self.words)}
            for value in values
        )
        by_value = [sorted(places[token] for token in own if token in places) for own in tokens]
        chosen, ends = (
            np.fromiter(itertools.chain(*by_value), np.int32),
            np.cumsum([0, *map(len, by_value)], dtype=np.int32),
        )
        return sparse.csr_array((np.ones(len(chosen)), chosen, ends), (len(values), len(places)))[codes]


class ColumnStats:
    """What a preprocessor is made from. A shared block's holders add up their sums, and join their lists of tokens."""

    def __init__(self, dataset: PartyDataset, block: ColumnBlock, job: FederationJob, key: bytes | None) -> None:
        self._dataset, self._block, self._job, self._key = dataset, block, job, key.hex() if key else None
        self._numeric = [name for name, kind in block.columns.items() if kind == NUMBERS]
        self._text = [name for name, kind in block.columns.items() if kind != NUMBERS]
        self._words = [name for name, kind in block.columns.items() if kind == WORDS]
        # One row adds one to the histogram of each of the party's columns, whatever their block.
        columns = sum(kind not in (TEXT, WORDS) for kind in dataset.kinds().values())
        self._deviation = privacy.histogram_noise(job) * math.sqrt(columns) if job.epsilon else 0

    def hold_back_scarce(self) -> list[str]:
        """Shared numbers of which so few rows have one that a sum would show it. Returns their names."""
        if not self._block.is_shared or self._job.epsilon:
            return []
        known = {name: np.count_nonzero(~np.isnan(_numbers(self._dataset, name))) for name in self._numeric}
        for name in (scarce := [name for name in known if 0 < known[name] < self._job.min_count]):
            self._dataset.hold_back(name)
        return scarce

    def disagreements(self, site: str, pooled: Array) -> list[str]:
        """Between its own numbers and the other holders', whose sums it finds by subtraction."""
        if self._job.epsilon:
            return []
        own = self.sums(b"").reshape(-1, 4)
        pairs = zip(self._numeric, own, pooled.reshape(-1, 4) - own, strict=True)
        compared = (
            (name, [*map(_moments, both)]) for name, *both in pairs if min(each[1] for each in both) >= _FEWEST_COMPARED
        )
        return [each for name, both in compared for each in sites.numbers_disagree(name, site, *both)]

    def sums(self, secret: bytes) -> Array:
        found = [np.zeros(0)]
        for name in self._numeric:
            values = _numbers(self._dataset, name)
            known = values[~np.isnan(values)]
            if self._job.epsilon:
                found.append(privacy.noisy_histogram(known, self._deviation, derive(secret, f"histogram {name}")))
            else:
                found.append(np.array([len(values), len(known), known.sum(), known @ known]))
        return np.concatenate(found)

    def tokens(self) -> dict[str, list[str]]:
        """Of the commonest categories. One that a single row has would teach nothing, and might name a person."""
        found: dict[str, list[str]] = {}
        for name in () if self._job.epsilon else self._text:
            codes, values = self._dataset.categories(name)
            counts: Counter[str] = Counter()
            for value, times in zip(values, np.bincount(codes).tolist(), strict=True):
                counts.update(dict.fromkeys(map(str.casefold, _terms(value, name in self._words)), times))
            least = max(2, self._job.min_count * self._block.is_shared)
            commonest = counts.most_common(_MOST_WORDS if name in self._words else MAX_CATEGORIES)
            found[name] = sorted(self._sent(name, value) for value, times in commonest if times >= least)
        return found

    def _sent(self, column: str, value: str) -> str:
        """A missing value's token is left readable, so that the coordinator can pass it over when it compares sites."""
        if self._key and self._job.version > 1:
            return value and encrypt_name(bytes.fromhex(self._key), column, value)
        return _token(column, value, self._key, False)

    def preprocessor(self, sums: Array, tokens: dict[str, list[str]]) -> Preprocessor:
        numbers = {}
        for name, own in zip(self._numeric, np.split(sums, len(self._numeric) or 1), strict=False):
            if self._job.epsilon:
                numbers[name] = [*privacy.histogram_moments(own, self._deviation * len(self._block.holders) ** 0.5), 1]
                continue
            mean, deviation = _moments(own)
            numbers[name] = [mean, deviation or abs(mean) or 1.0, bool(own[0] > own[1] + 0.5)]
        buckets = [str(bucket) for bucket in range(_BUCKETS)]
        categories = {name: buckets if self._job.epsilon else tokens[name] for name in self._text}
        if (key := self._key) and self._job.version > 1 and not self._job.epsilon:
            opened = partial(decrypt_name, bytes.fromhex(key))
            categories, key = (
                {name: sorted(one and opened(name, one) for one in own) for name, own in categories.items()},
                None,
            )
        return Preprocessor(numbers, categories, self._block.spans, key, bool(self._job.epsilon), self._words)


def _moments(sums: Array) -> tuple[float, float]:
    _, known, total, squares = map(float, sums)
    mean = total / max(known, 1)
    variance = squares / max(known, 1) - mean**2
    return mean, variance**0.5 if variance > 1e-14 * mean**2 else 0.0


def _terms(value: str, as_words: bool) -> list[str]:
    return re.findall(r"[^\W\d_]{2,}", value.casefold()) if as_words else [value]


def _token(column: str, value: str, key: str | None, private: bool) -> str:
    if key is None and not private:
        return value.casefold()
    digest = derive(b"" if private else bytes.fromhex(key or ""), f"{column}\0{value.casefold()}")
    return str(digest[0] % _BUCKETS) if private else digest[:8].hex()


def _numbers(dataset: PartyDataset, name: str) -> Array:
    if (values := dataset.numbers(name)) is None:
        raise UserError(f"The column {name!r} of {dataset.table.source} holds text, and the model needs numbers there.")
    return values
