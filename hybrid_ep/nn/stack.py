"""The matrices of a rank's groups of rows, which need not lie together."""

import torch
from torch import Tensor


class Stack:
    """A rank's own experts' matrices, and after them those of its spare slots, if any.

    `parts` has those of the two that are not empty. Groups past the last matrix have no rows.
    """

    def __init__(self, own: Tensor, slots: Tensor | None = None) -> None:
        self.parts, groups = [own], own.shape[0]
        if slots is not None and slots.shape[0]:
            self.parts, groups = [own, slots] if groups else [slots], groups + slots.shape[0]
        self.shape = (groups, *own.shape[1:])

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def mT(self) -> "Stack":
        return Stack(*(part.mT for part in self.parts))

    def joined(self) -> Tensor:
        """A copy, if there are two parts."""
        return self.parts[0] if len(self.parts) == 1 else torch.cat(self.parts)
