"""Secure aggregation (Bonawitz et al., CCS 2017): the coordinator learns a sum and none of its terms.

Each party adds a mask of its own, and for each other party a pairwise mask that cancels in the sum. It first
secret-shares the seeds of both. A majority then reveals the own seed of each party that answered, and the pairwise seed
of each that dropped out, but never both seeds of one party.
"""

import os
from collections.abc import Mapping, Sequence

import numpy as np
from Crypto.Protocol.SecretSharing import Shamir

from oxteam.federate.keys import KeyPair, derive, random_words
from oxteam.federate.net.wire import Array, Arrays, Malformed, Message

Holders = Mapping[str, Sequence[str]]  # for each array's name, the parties that add to it
Units = Sequence[float]  # numbers travel as whole multiples of these, one 64-bit word each

PARAMETER_UNITS = (2.0**-32,)
STATISTIC_UNITS = tuple(2.0**power for power in range(200, -101, -50))
SEED_BYTES = 16


def majority(parties: int) -> int:
    return parties // 2 + 1


def to_words(values: Array, units: Units) -> Array:
    rest, words = values.astype(np.float64).ravel(), []
    for unit in units:
        words.append(np.rint(rest / unit))
        rest = rest - words[-1] * unit
    return np.concatenate(words).astype(np.int64).view(np.uint64)


def from_words(words: Array, units: Units) -> Array:
    return np.asarray(units) @ words.view(np.int64).reshape(len(units), -1)


class SecureSumParty:
    """A party's part in one sum."""

    def __init__(self, name: str, key_pair: KeyPair, publics: Mapping[str, str], members: Sequence[str]) -> None:
        if len(set(members)) < 3:
            raise Malformed("a secure sum needs three parties")
        self._name, self._key_pair, self._publics, self._members = name, key_pair, publics, members
        self._own_seed, self._pair_seed = os.urandom(SEED_BYTES), os.urandom(SEED_BYTES)
        self._pair = KeyPair(self._pair_seed)
        self._held: dict[str, bytes] = {}
        self._holders: Holders = {}

    def deal(self) -> Message:
        parties = len(self._members)
        own, pair = (Shamir.split(majority(parties), parties, seed) for seed in (self._own_seed, self._pair_seed))
        shares = {
            member: self._key_pair.seal(self._publics[member], own[at][1] + pair[at][1])
            for at, member in enumerate(self._members)
        }
        return Message("deal", {"key": self._pair.public, "shares": shares})

    def mask(self, words: Arrays, holders: Holders, dealt: Mapping[str, Sequence[str]]) -> Arrays:
        """`dealt` has each dealer's public key and its sealed shares for this party."""
        if self._held or any(len(dealt.keys() & holders[name]) < 3 for name in words):
            raise Malformed("it would use a mask twice, or among fewer than three parties")
        self._holders = {name: holders[name] for name in words}
        self._held = {name: self._key_pair.unseal(self._publics[name], sealed) for name, (_, sealed) in dealt.items()}
        agreed = {name: self._pair.agree(key) for name, (key, _) in dealt.items() if name != self._name}
        masked = {}
        for name, values in words.items():
            masked[name] = values + _mask(self._own_seed, name, len(values))
            for other in agreed.keys() & holders[name]:
                masked[name] += _pair_mask(agreed[other], name, len(values), self._name < other)
        return masked

    def reveal(self, answered: Sequence[str]) -> Message:
        present = self._held.keys() & answered
        if not can_unmask(present, self._members, self._holders):
            raise Malformed("too few parties are left in the sum to hide each other")
        held, self._held, self._members = self._held, {}, ()
        halves = {name: both[:SEED_BYTES] if name in present else both[SEED_BYTES:] for name, both in held.items()}
        return Message("reveal", {"shares": {name: share.hex() for name, share in halves.items()}})


def can_unmask(answered: set[str], members: Sequence[str], holders: Holders) -> bool:
    return len(answered) >= majority(len(members)) > 1 and all(len(answered & set(own)) > 1 for own in holders.values())


def unmask(
    masked: Mapping[str, Arrays],
    holders: Holders,
    keys: Mapping[str, str],
    shares: Mapping[str, list[tuple[int, bytes]]],
) -> Arrays:
    """The sums of those who answered. `keys` and `shares` are by dealer."""
    seeds = {dealer: Shamir.combine(shares[dealer]) for dealer in keys}
    sums = {}
    for name, own in holders.items():
        answered = [party for party in own if party in masked]
        length = len(masked[answered[0]][name])
        sums[name] = sum(masked[party][name] - _mask(seeds[party], name, length) for party in answered)
        for gone in (keys.keys() & own) - masked.keys():
            for party in answered:
                sums[name] += _pair_mask(KeyPair(seeds[gone]).agree(keys[party]), name, length, gone < party)
    return sums


def _mask(seed: bytes, name: str, length: int) -> Array:
    return random_words(derive(seed, f"mask {name}"), length)


def _pair_mask(agreed: bytes, name: str, length: int, adds: bool) -> Array:
    return _mask(agreed, name, length) if adds else -_mask(agreed, name, length)
