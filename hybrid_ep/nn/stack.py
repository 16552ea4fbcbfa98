"""The matrices of a rank's groups of rows, which need not lie together."""

import torch
from torch import Tensor


class Stack:
    """A rank's own experts' matrices, and after them those of its spare slots, if any.

    `parts` has those of the two that are not empty. Groups past the last matrix have no rows.
    """

    def __init__(self, own: Tensor, slots: Tensor | None = None) -> None:
        self.parts = [part for part in (own, slots) if part is not None and len(part)] or [own]
        self.shape = (sum(map(len, self.parts)), *own.shape[1:])

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def mT(self) -> "Stack":
        return Stack(*(part.mT for part in self.parts))

    def joined(self) -> Tensor:
        """A copy, if there are two parts."""
        return self.parts[0] if len(self.parts) == 1 else torch.cat(self.parts)
