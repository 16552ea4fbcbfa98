"""Records a running job's routing, in the format that `hybrid-ep plan` and `bench` read."""

import os
import pickle
from itertools import count

import numpy as np
from torch import Tensor

from hybrid_ep.errors import ConfigError
from hybrid_ep.plan import Placement, Shape
from hybrid_ep.runtime.bootstrap import Bootstrap

_STEP = "the end of record_routing"
# A TCP store refuses values above 8 MiB.
_PIECE_BYTES = 4 << 20

_Number = tuple[int, int]
"""A dispatch's sequence number, and 0. Or the next one's, and a count of the plans for replicas."""
_Record = dict[_Number, np.ndarray]


class Recorder:
    """Keeps ids on the device, by sequence number, so that recording adds no host wait."""

    def __init__(self, peers: Bootstrap, shape: Shape) -> None:
        self._peers = peers
        self._shape = shape
        self._ids: dict[_Number, Tensor] = {}

    def add(self, number: int, ids: Tensor, placement: Placement) -> None:
        if len(placement.owners) == self._shape.num_experts:
            self._keep((number, 0), ids)

    def add_planned(self, number: int, ids: Tensor) -> None:
        """Ids from before any of them was given to a spare slot."""
        key = next((number, plan) for plan in count(1) if (number, plan) not in self._ids)
        self._keep(key, ids)

    def _keep(self, number: _Number, ids: Tensor) -> None:
        unknown = (ids < 0) | (ids >= self._shape.num_experts)
        self._ids[number] = ids.masked_fill(unknown, -1).short()

    def write(self, path: str | os.PathLike[str]) -> None:
        """Collective. The file is whole on every rank's return."""
        records = self._gather({number: ids.cpu().numpy() for number, ids in self._ids.items()})
        problem = None
        if self._peers.rank == 0:
            try:
                with open(path, "wb") as file:
                    np.savez_compressed(file, topk_ids=self._stack(records))
            except OSError as error:
                problem = f"rank 0 cannot write the routing to {os.fspath(path)!r}: {error}"
        problem = self._peers.gather(problem, _STEP)[0]
        if problem is not None:
            raise ConfigError(problem)

    def _gather(self, own: _Record) -> list[_Record]:
        """Every rank's record on rank 0, and nothing elsewhere."""
        store, data = self._peers.store, pickle.dumps(own)
        starts = range(0, len(data), _PIECE_BYTES)
        for piece, start in enumerate(starts):
            key = f"recording/{self._peers.rank}/{piece}"
            store.set(key, data[start : start + _PIECE_BYTES])  # type: ignore[arg-type]
        pieces = self._peers.gather(len(starts), _STEP)
        if self._peers.rank != 0:
            return []
        records = []
        for rank, length in enumerate(pieces):
            keys = [f"recording/{rank}/{piece}" for piece in range(length)]
            records.append(pickle.loads(b"".join(store.get(key) for key in keys)))
            for key in keys:
                store.delete_key(key)
        return records

    def _stack(self, records: list[_Record]) -> np.ndarray:
        numbers = sorted({number for record in records for number in record})
        tokens = max((len(ids) for record in records for ids in record.values()), default=0)
        stacked = np.full((len(numbers), len(records), tokens, self._shape.top_k), -1, np.int16)
        for call, number in enumerate(numbers):
            for rank, record in enumerate(records):
                if number in record:
                    ids = record[number]
                    stacked[call, rank, : len(ids), : ids.shape[1]] = ids
        return stacked
