"""Sums of rows in a fixed order, so that their bits are the same on every device and run."""

import torch


def block_rows(rows: torch.Tensor) -> int:
    """How many of `rows` to work on at once as float32: on a CPU, what stays in its cache."""
    elements = 1 << (24 if rows.is_cuda else 17)
    return max(1, elements // rows.shape[1])


class Summation:
    """Adds row `rows[i]` to sum number `targets[i]`, for ascending `i`, into `size` sums.

    The sums are taken longest first, so that the n-th terms of a block are one dense addition.
    """

    def __init__(self, targets: torch.Tensor, rows: torch.Tensor, size: int) -> None:
        lengths = torch.bincount(targets, minlength=size)
        starts = lengths.cumsum(0) - lengths
        lengths, self._order = lengths.sort(descending=True, stable=True)
        starts = starts[self._order]
        rows = rows[targets.argsort(stable=True)]
        longer = size - torch.bincount(lengths).cumsum(0)[:-1]
        self._terms = [rows[starts[:count] + n] for n, count in enumerate(longer.tolist())]

    def __call__(
        self,
        source: torch.Tensor,
        out: torch.Tensor,
        weights: torch.Tensor | None = None,
        bias: torch.Tensor | None = None,
    ) -> None:
        """Sums in float32 from zero, adds `bias` last, and rounds to the dtype of `source`."""
        size, width = len(self._order), source.shape[1]
        step = max(1, min(size, block_rows(source)))
        narrow = source.new_empty((step, width))
        sums, wide = source.new_empty((2, step, width), dtype=torch.float32)
        blocks = [rows.split(step) for rows in self._terms]
        scales = None if weights is None else [weights[r, None].split(step) for r in self._terms]
        for block, targets in enumerate(self._order.split(step)):
            sums.zero_()
            for n, terms in enumerate(blocks):
                if block >= len(terms):
                    break
                count = terms[block].shape[0]
                total, term = _head(sums, count), _head(wide, count)
                term.copy_(torch.index_select(source, 0, terms[block], out=_head(narrow, count)))
                if scales is not None:
                    term.mul_(scales[n][block])
                total.add_(term)
            count = targets.shape[0]
            total = _head(sums, count)
            if bias is not None:
                total.add_(bias.index_select(0, targets))
            out.index_copy_(0, targets, _head(narrow, count).copy_(total))


def _head(block: torch.Tensor, count: int) -> torch.Tensor:
    """Its first rows. Most blocks are full, and slicing costs as much as a small addition."""
    return block if count == block.shape[0] else block[:count]
