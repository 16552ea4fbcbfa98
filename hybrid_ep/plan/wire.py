"""A row as it crosses a link."""

from dataclasses import dataclass
from typing import Literal, Self

from hybrid_ep.plan.abi import MXFP8_BLOCK, NVFP4_BLOCK, SCALE_GROUP
from hybrid_ep.plan.c_layout import round_up
from hybrid_ep.plan.shape import Shape

Format = Literal["fp8", "mxfp8", "nvfp4"]
BLOCKS: dict[Format, int] = {"fp8": SCALE_GROUP, "mxfp8": MXFP8_BLOCK, "nvfp4": NVFP4_BLOCK}
"""The channels that share a scale: a float32 in FP8, and a byte in the others."""

_VECTOR_BYTES = 16
"""TMA and the transports move multiples of this."""


@dataclass(frozen=True, slots=True)
class WireFormat:
    """A row of `items`, and its metadata: `weights` floats first, and `scale_words` words last.

    An item of NVFP4 is a pair of values, as it is in torch.
    """

    items: int
    item_bytes: int
    weights: int = 0
    scale_words: int = 0

    @classmethod
    def of(
        cls,
        shape: Shape,
        *,
        rows: bool = True,
        weights: bool = False,
        format: Format | None = None,
        scales: int | None = None,
    ) -> Self:
        """Cast rows have a scale for each block, unless the caller brings fewer `scales`."""
        if format is None:
            return cls(shape.hidden, shape.item_bytes * rows, shape.top_k * weights)
        items = -(-shape.hidden // 2) if format == "nvfp4" else shape.hidden
        scales = block_count(shape, format) if scales is None else scales
        return cls(items, 1, shape.top_k * weights, scales if format == "fp8" else -(-scales // 4))

    @classmethod
    def of_fp8_sums(cls, shape: Shape) -> Self:
        """Their scales follow their codes, from a whole vector on, so a ring needs no metadata.

        The narrowest rows have both in one vector, or they would outgrow their uncast form.
        """
        codes = 8 if shape.hidden <= 8 else round_up(shape.hidden, _VECTOR_BYTES)
        return cls(codes + block_count(shape, "mxfp8"), 1)

    @classmethod
    def widest(cls, shape: Shape) -> Self:
        """No call's rows or metadata are wider, so buffers are sized for this.

        `anchored` in csrc/normal/rdma.cuh works out the same.
        """
        words = cls.of(shape, format="nvfp4").scale_words
        return cls(shape.hidden, shape.item_bytes, shape.top_k, words)

    @property
    def pitch(self) -> int:
        return round_up(self.items * self.item_bytes, _VECTOR_BYTES)

    @property
    def metadata_pitch(self) -> int:
        return round_up(4 * (self.weights + self.scale_words), _VECTOR_BYTES)

    @property
    def nbytes(self) -> int:
        return self.pitch + self.metadata_pitch

    @property
    def packed_scale_words(self) -> int:
        """Of the scales as exponent bytes, four to a word."""
        return -(-self.scale_words // 4)


def block_count(shape: Shape, format: Format) -> int:
    """A row's last block may be shorter."""
    return -(-shape.hidden // BLOCKS[format])
