"""The sizes that an executor is built for."""

from dataclasses import dataclass

ITEM_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4}


@dataclass(frozen=True)
class Shape:
    hidden: int
    num_experts: int
    top_k: int
    max_tokens: int
    decode_tokens: int = 0
    in_flight: int = 1
    dtype: str = "bfloat16"

    @property
    def item_bytes(self) -> int:
        return ITEM_BYTES[self.dtype]

    @property
    def row_bytes(self) -> int:
        return self.hidden * self.item_bytes
