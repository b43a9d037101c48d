"""How a checkpoint is quantised, in terms that all formats share."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from specloom.kernels.schemes import Code, ScaleType, Scheme
from specloom.weights.readers.quantized.patterns import Patterns

ScaleBlock = tuple[int, int]  # the rows and columns that share a scale; 0 is all of them
TENSOR: ScaleBlock = (0, 0)
CHANNEL: ScaleBlock = (1, 0)

# Where codes are: under the weight's own name, in weight_packed, in NAME_blocks, or transposed in qweight.
# The last two have modules of their own.
CodeLayout = Literal["plain", "packed", "blocks", "awq", "gptq", "mlx", "bitsandbytes"]

_INTEGERS: dict[int, Code] = {2: "int2", 3: "int3", 4: "int4", 5: "int5", 6: "int6", 7: "int8", 8: "int8"}


@dataclass(frozen=True)
class Encoding:
    """How one matrix is stored."""

    layout: CodeLayout
    kind: Literal["int", "e4m3", "e2m1", "nf4", "fp4"]
    bits: int
    blocks: tuple[ScaleBlock, ...]  # any of these, the likeliest first: the scales' shape tells which
    scale: ScaleType = "float16"  # the usual type, and the only one where it is e4m3
    zeros: bool = False  # whether zero points must be stored
    # GPTQ's first version stores zero points less one. Taken from a whole word, a zero of 0 borrows from the next.
    zeros_less_one: Literal["by field", "by word"] | None = None
    divides: bool = False  # whether a weight is its code divided by the scale
    outer: Literal["times", "over"] | None = None  # how a global scale applies
    ordered: bool = False  # whether each column's group must be stored
    minima: bool = False  # whether each group stores what its lowest code stands for

    def __str__(self) -> str:
        if self.kind == "int":
            return f"int{self.bits}"
        if self.kind == "e2m1":
            return "NVFP4" if self.scale == "e4m3" else "MXFP4"
        if self.kind != "e4m3":
            return self.kind.upper()
        return "MXFP8" if self.scale == "e8m0" else "FP8"

    @property
    def code(self) -> Code:
        return _INTEGERS[self.bits] if self.kind == "int" else self.kind

    def scheme(self, block: ScaleBlock, columns: int, scale: ScaleType, zeros: bool) -> Scheme | None:
        """The one that holds such a matrix exactly, if any does."""
        group = block[1]
        if group % 16 and group < columns:
            return None
        outer: Literal["row"] | None = "row" if self.outer else None
        return Scheme(self.code, 0 if group >= columns else group, scale, zeros, outer, self.minima)


@dataclass(frozen=True)
class Quantization:
    maker: str
    linear: Encoding | None = None  # of each linear module that no rule names
    table: Encoding | None = None  # likewise, of each embedding
    rules: Sequence[tuple[Patterns, Encoding | None]] = ()  # the first that matches holds
    ignored: Patterns | None = None
    head: bool = False  # whether the output head is quantised unless it is ignored
    complete: bool = True  # false where the maker leaves some modules alone without listing them
    optional: bool = False  # whether any weights, though not all, may be stored in floats whatever the config says

    @property
    def name(self) -> str:
        encodings = (self.linear, self.table, *(encoding for _, encoding in self.rules))
        kinds = " and ".join(dict.fromkeys(str(encoding) for encoding in encodings if encoding))
        return f"{self.maker} {kinds or 'of the KV cache only'}".strip()

    def encoding(self, module: str, table: bool = False) -> Encoding | None:
        if self.ignored and self.ignored.match(module):
            return None
        usual = self.table if table else self.linear
        return next((encoding for patterns, encoding in self.rules if patterns.match(module)), usual)

    def demands(self, module: str) -> Encoding | None:
        """The encoding of a linear module that no reading of the ignore list leaves alone. Makers differ on that."""
        return None if self.ignored and self.ignored.may_match(module) else self.encoding(module)
