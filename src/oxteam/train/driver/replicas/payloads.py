"""What trainers are sent of the job: the model, the datasets, and batches that only the driver can load."""

from collections import Counter
from collections.abc import Collection
from typing import Any

from oxteam.errors import UserError, size_in_words
from oxteam.team.executors.pool import ExecutorPool
from oxteam.team.transfer.fetch import Manifest
from oxteam.train import protocol as m
from oxteam.train.core import data, frozen
from oxteam.train.core.batches import MicroBatch, generators_kept
from oxteam.train.core.serialization import Packed, TooLarge, cut_at_tensors, pack
from oxteam.train.core.spec import TRAINING, TrainSpec
from oxteam.train.core.stream import StreamedSamples

_LARGEST_DATASET_SENT = 64_000_000  # to another machine; a larger one is streamed, so that training starts at once


class Payloads:
    def __init__(self, spec: TrainSpec, pool: ExecutorPool) -> None:
        self._spec, self._pool = spec, pool
        services: dict[str, Any] = {"batch": self._batch, "trial": self._trial, "training_data": self._training_data}
        pool.services |= services
        self.sent_datasets: set[str] = set()
        self.loads_here = Counter[str]()  # by dataset
        self._spec_manifest: Manifest | None = None
        self._dataset_manifests: dict[str, Manifest | None] = {}

    def for_newcomer(self) -> tuple[Manifest, dict[str, Manifest]]:
        self._spec_manifest = self._spec_manifest or self._pool.wrap(self._pack_spec(), cut_at_tensors)
        for name in self._spec.datasets.keys() - self._dataset_manifests.keys():
            self._dataset_manifests[name] = self._wrap_dataset(name)
        return self._spec_manifest, {name: each for name, each in self._dataset_manifests.items() if each}

    def forget(self, job: bool, datasets: Collection[str] = ()) -> None:
        """These are packed again for the next newcomer."""
        self._spec_manifest = None if job else self._spec_manifest
        self._dataset_manifests = {name: each for name, each in self._dataset_manifests.items() if name not in datasets}

    def replacement(self, job: bool, datasets: Collection[str], known: frozen.Hashes) -> m.Replace:
        self.forget(job, datasets)
        manifests = {name: self._wrap_dataset(name) for name in datasets}
        if not job:
            return m.Replace(None, manifests)
        with frozen.emptied(self._spec, known) as names:
            return m.Replace(self._pack_spec(), manifests, names)

    def _training_data(self) -> Manifest:
        """For a worker's loaders. Its own copy may hold open files by now."""
        spec = self._spec
        content = spec.datasets[TRAINING], spec.collate_fns.get(TRAINING), spec.torch_settings.default_dtype
        try:
            return self._pool.wrap(pack(content), cut_at_tensors)
        except Exception as error:
            raise UserError(f"it cannot be sent ({error})") from error

    def _pack_spec(self) -> Packed:
        try:
            return pack(self._spec)
        except Exception as error:
            raise UserError(
                f"The model, loss or optimizer cannot be sent to the workers: {error}. "
                "Open files, locks and connections do not travel: open them on first use."
            ) from error

    def _wrap_dataset(self, name: str) -> Manifest | None:
        content = self._spec.datasets[name], self._spec.collate_fns.get(name)
        if isinstance(content[0], StreamedSamples):
            return None
        try:
            packed = pack(content, None if self._pool.is_local else _LARGEST_DATASET_SENT)
            self.sent_datasets.add(name)
            return self._pool.wrap(packed, cut_at_tensors)
        except TooLarge:
            reason = f"holds over {size_in_words(_LARGEST_DATASET_SENT)}"
        except Exception as error:
            reason = f"cannot be sent to workers ({error})"
        self._pool.tell_once(f"The {name} data {reason}, so they are sent batches from here.")
        return None

    def _batch(self, dataset: str, micro_batch: MicroBatch) -> Packed:
        with generators_kept():
            self.loads_here[dataset] += 1
            return pack(data.load_from(self._spec, dataset, micro_batch))

    def _trial(self, trial: MicroBatch, slice_size: int, is_cut: bool) -> Packed:
        with generators_kept():
            return pack(data.load_trial(self._spec, trial, slice_size, is_cut))
