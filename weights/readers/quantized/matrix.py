"""One quantised weight, read by rows from the tensors that hold its codes and scales."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from specloom.errors import CheckpointError
from specloom.kernels.codebooks import codebook
from specloom.kernels.schemes import BITS, Scheme
from specloom.weights.readers.quantized.bits import awq_fields, fields, transposed
from specloom.weights.readers.quantized.description import Encoding, ScaleBlock
from specloom.weights.readers.quantized.raw import RawTensors


@dataclass(frozen=True, slots=True)
class QuantizedMatrix:
    """Rows are outputs, counted through all the matrices of a stack. The shapes of its tensors have been checked."""

    raw: RawTensors
    names: Mapping[str, str]  # of the stored tensors, by their part: codes, scales, zeros, outer, groups and so on
    encoding: Encoding
    shape: tuple[int, ...]
    block: ScaleBlock
    scheme: Scheme | None
    reordered: bool  # whether its columns do not come group by group

    def packed(self, first: int, count: int) -> Tensor:
        assert self.scheme
        parts = self._parts(first, count)
        if self.reordered:
            parts["codes"] = parts["codes"].gather(1, self.order().long().expand(count, -1))
        if self.scheme.integer and not self.scheme.zeros and self.encoding.bits != BITS[self.scheme.code]:
            parts["codes"] = parts["codes"] + (self.scheme.zero - self._middle)
        return self.scheme.pack(**parts)

    def decoded(self, first: int, count: int) -> Tensor:
        """float32 [count, columns]."""
        parts = self._parts(first, count)
        columns = self.shape[-1]
        groups = self._groups() if self.reordered else torch.arange(columns) // (self.block[1] or columns)
        codes = parts["codes"]
        scales = parts["scales"]
        if book := codebook(self.encoding.code):
            values = torch.from_numpy(book.levels)[codes.int()]
        elif self.encoding.kind == "e4m3":
            values = codes.view(torch.float8_e4m3fn).float()
        else:
            values = codes.float() - (parts["zeros"][:, groups] if "zeros" in parts else self._middle)
        scales = torch.exp2(scales.float() - 127) if scales.dtype == torch.uint8 else scales.float()
        values.mul_((scales * parts.get("outer", 1.0))[:, groups])
        return values.sub_(parts["minima"][:, groups]) if "minima" in parts else values

    def order(self) -> Tensor:
        return self._groups().argsort(stable=True).int()

    @property
    def _middle(self) -> int:
        return 0 if self.encoding.minima else 1 << (self.encoding.bits - 1)

    def _groups(self) -> Tensor:
        return self.raw.whole(self.names["groups"]).long()

    def _parts(self, first: int, count: int) -> dict[str, Tensor]:
        """The arguments of `Scheme.pack`, with the columns as they are stored."""
        parts = (
            self._by_columns(first, count) if self.encoding.layout in ("awq", "gptq") else self._by_rows(first, count)
        )
        return parts | {"codes": parts["codes"][:, : self.shape[-1]]}

    def _by_columns(self, first: int, count: int) -> dict[str, Tensor]:
        raw = self.raw
        names = self.names
        bits = self.encoding.bits
        start, words, skip = self._words(first, count, raw.stored[names["zeros"]].shape[1])
        packed_zeros = raw.columns(names["zeros"], start, words)
        if self.encoding.layout == "awq":
            codes = awq_fields(raw.columns(names["codes"], start, words))[skip : skip + count]
            zeros = awq_fields(packed_zeros)[skip : skip + count]
        else:
            codes = fields(transposed(raw.columns(names["codes"], first, count)), bits)
            if self.encoding.zeros_less_one == "by word":
                one_in_each_field = (2**32 - 1) // (2**bits - 1)
                packed_zeros = (packed_zeros.long() + one_in_each_field).int()  # modulo 2 ** 32
            zeros = fields(packed_zeros, bits).T[skip : skip + count]
        if self.encoding.zeros_less_one == "by field":
            zeros = zeros + 1 & 2**bits - 1
        return {"codes": codes, "zeros": zeros, "scales": raw.columns(names["scales"], first, count).T}

    def _by_rows(self, first: int, count: int) -> dict[str, Tensor]:
        raw = self.raw
        names = self.names
        bits = self.encoding.bits
        stored = raw.stored[names["codes"]].shape
        data = raw.rows(names["codes"], first, count, stored[-1] * (stored[-2] if len(stored) > len(self.shape) else 1))
        signed = data.dtype == torch.int8 and self.encoding.kind == "int"
        parts = {
            "codes": self._unsigned("codes", data) if signed else fields(data, bits),
            "scales": self._shared("scales", first, count, self.block),
        }
        if self.encoding.divides:
            parts["scales"] = 1 / parts["scales"].float()
        if "outer" in names:
            outer = self._shared("outer", first, count, (0, 0)).float()
            parts["outer"] = outer if self.encoding.outer == "times" else 1 / outer
        if "zeros" in names and raw.dtype(names["zeros"]) == "I8":
            parts["zeros"] = self._unsigned("zeros", self._shared("zeros", first, count, self.block))
        elif "zeros" in names:
            height, width = raw.stored[names["zeros"]].shape
            start, words, skip = self._words(first, count, height)
            parts["zeros"] = fields(raw.rows(names["zeros"], start, words, width).T, bits).T[skip : skip + count]
        return parts

    def _words(self, first: int, count: int, total: int) -> tuple[int, int, int]:
        """For values packed along the outputs: the first word, how many, and the fields before `first`."""
        start = first // 32 * self.encoding.bits  # 32 fields end with a word, whatever their width
        return start, min(total, -(-(first + count) // 32) * self.encoding.bits) - start, first % 32

    def _shared(self, part: str, first: int, count: int, block: ScaleBlock) -> Tensor:
        """[count, groups]: what a block of rows shares is repeated for each of them."""
        name = self.names[part]
        (rows, columns) = self.shape[-2:]
        if all(size == 1 for size in self.raw.stored[name].shape):
            return self.raw.whole(name).expand(count, 1)
        height = block[0] or rows
        width = -(-columns // (block[1] or columns))
        if height == 1:
            return self.raw.rows(name, first, count, width)
        index = torch.arange(first, first + count)
        index = index // rows * -(-rows // height) + index % rows // height
        low = int(index[0])
        high = int(index[-1])
        return self.raw.rows(name, low, high - low + 1, width)[index - low]

    def _unsigned(self, part: str, signed: Tensor) -> Tensor:
        values = signed.view(torch.uint8) + self._middle  # modulo 256
        if self.encoding.bits < 8 and int(values.max()) >> self.encoding.bits:
            name = self.names[part]
            raise CheckpointError(
                f"{self.raw.stored[name].file}: {name} has values of more than the {self.encoding.bits} bits that "
                "the config gives it. Check that config.json belongs to these weights."
            )
        return values
