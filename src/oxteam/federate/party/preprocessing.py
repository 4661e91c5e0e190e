"""From a block's columns to a matrix. All the block's holders preprocess it alike, from pooled statistics."""

import math
from collections import Counter
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from oxteam.errors import UserError, some
from oxteam.federate import privacy
from oxteam.federate.job import FederationJob
from oxteam.federate.keys import derive
from oxteam.federate.layout import MAX_CATEGORIES, NUMBERS, TEXT, ColumnBlock
from oxteam.federate.learn.problem import Matrix
from oxteam.federate.net.wire import Array
from oxteam.federate.party.dataset import PartyDataset

_BUCKETS = 64  # under differential privacy categories are hashed into these, as no list of them may leave


@dataclass(frozen=True)
class Preprocessor:
    """Numbers are standardised, and a missing one is the mean, with a flag. Categories are one-hot."""

    numbers: dict[str, list[float]]  # mean, deviation, and 1 if there is a flag
    categories: dict[str, list[str]]  # each text column's tokens: its categories, hashed if the column is shared
    spans: list[list[int]]
    key: str | None  # turns a shared category into its token
    private: bool

    def names(self, dataset: PartyDataset) -> list[str]:
        """Of the inputs, as far as this party knows them."""
        found = [*self.numbers, *(f"{name} is missing" for name, (_, _, flag) in self.numbers.items() if flag)]
        for name, tokens in self.categories.items():
            known = {_token(name, one, self.key, self.private): one for one in dataset.columns[name].categories()[1]}
            found += [f"{name} = {known.get(token, '(seen elsewhere)') or '(missing)'}" for token in tokens]
        return found + [str(index) for first, past in self.spans for index in range(first, past)]

    def matrix(self, dataset: PartyDataset) -> Matrix:
        if missing := [name for name in (*self.numbers, *self.categories) if name not in dataset.columns]:
            raise UserError(f"{dataset.table.source} lacks columns that the model needs: {some(missing)}.")
        if self.spans and dataset.table.sparse is None:
            raise UserError(f"{dataset.table.source} is not in LIBSVM's format, which the model was trained on.")
        rows = dataset.table.rows
        values = {name: _numbers(dataset, name) for name in self.numbers}
        dense = [np.nan_to_num((values[name] - mean) / scale) for name, (mean, scale, _) in self.numbers.items()]
        dense = [np.clip(one, -10, 10) for one in dense] if self.private else dense
        dense += [np.isnan(values[name]) for name, (_, _, flag) in self.numbers.items() if flag]
        if not self.categories and not self.spans:
            return np.column_stack([*dense, np.ones(rows)])
        parts = [sparse.csr_array(np.column_stack(dense), dtype=float)] if dense else []
        parts += [self._one_hot(dataset, name) for name in self.categories]
        for first, past in self.spans:
            given = dataset.table.sparse
            widened = sparse.csr_array((given.data, given.indices, given.indptr), (rows, max(past, given.shape[1])))
            parts.append(widened[:, first:past])
        return sparse.hstack([*parts, sparse.csr_array(np.ones((rows, 1)))], format="csr")

    def _one_hot(self, dataset: PartyDataset, name: str) -> Matrix:
        codes, values = dataset.columns[name].categories()
        places = {token: at for at, token in enumerate(self.categories[name])}
        by_value = [places.get(_token(name, value, self.key, self.private), -1) for value in values]
        chosen = np.array(by_value, np.int32)[codes]
        ends = np.append(0, np.cumsum(chosen >= 0)).astype(np.int32)
        return sparse.csr_array((np.ones(ends[-1]), chosen[chosen >= 0], ends), (len(codes), len(places)))


class ColumnStats:
    """What a preprocessor is made from. A shared block's holders add up their sums, and join their lists of tokens."""

    def __init__(self, dataset: PartyDataset, block: ColumnBlock, job: FederationJob, key: bytes | None) -> None:
        self._dataset, self._block, self._job, self._key = dataset, block, job, key.hex() if key else None
        self._numeric = [name for name, kind in block.columns.items() if kind == NUMBERS]
        self._text = [name for name, kind in block.columns.items() if kind == TEXT]
        # One row adds one to the histogram of each of the party's columns, whatever their block.
        columns = sum(kind != TEXT for kind in dataset.kinds().values())
        self._deviation = privacy.histogram_noise(job) * math.sqrt(columns) if job.epsilon else 0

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
            codes, values = self._dataset.columns[name].categories()
            counts: Counter[str] = Counter()
            for value, times in zip(values, np.bincount(codes).tolist(), strict=True):
                counts[value.casefold()] += times
            common = [value for value, times in counts.most_common(MAX_CATEGORIES) if times > 1]
            found[name] = sorted(_token(name, value, self._key, False) for value in common)
        return found

    def preprocessor(self, sums: Array, tokens: dict[str, list[str]]) -> Preprocessor:
        numbers = {}
        for name, own in zip(self._numeric, np.split(sums, len(self._numeric) or 1), strict=False):
            if self._job.epsilon:
                numbers[name] = [*privacy.histogram_moments(own, self._deviation * len(self._block.holders) ** 0.5), 1]
                continue
            rows, known, total, squares = map(float, own)
            mean = total / max(known, 1)
            variance = squares / max(known, 1) - mean**2
            deviation = variance**0.5 if variance > 1e-14 * mean**2 else abs(mean) or 1.0
            numbers[name] = [mean, deviation, rows > known + 0.5]
        buckets = [str(bucket) for bucket in range(_BUCKETS)]
        categories = {name: buckets if self._job.epsilon else tokens[name] for name in self._text}
        return Preprocessor(numbers, categories, self._block.spans, self._key, bool(self._job.epsilon))


def _token(column: str, value: str, key: str | None, private: bool) -> str:
    if key is None and not private:
        return value.casefold()
    digest = derive(b"" if private else bytes.fromhex(key or ""), f"{column}\0{value.casefold()}")
    return str(digest[0] % _BUCKETS) if private else digest[:8].hex()


def _numbers(dataset: PartyDataset, name: str) -> Array:
    if (values := dataset.numbers(name)) is None:
        raise UserError(f"The column {name!r} of {dataset.table.source} holds text, and the model needs numbers there.")
    return values
