"""The options that a vision tower has outside its layers."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from specloom.blocks.core.options import Flag, Offset, Options
from specloom.blocks.vision.patches import PatchOptions
from specloom.blocks.vision.projector import ProjectorOptions

Layers = Annotated[list[int], BeforeValidator(lambda value: [value] if isinstance(value, int) else value)]


class AddedFeatureOptions(ProjectorOptions):
    """Further projectors, each on one layer's output. The nth one's rows are added after the text model's nth layer.

    Their tensors are named in the group `added`, where `{layer}` counts the projectors.
    """

    layers: list[Offset]
    """The layers of the tower, from 0."""


class RotaryAxesOptions(Options):
    """The text model's rotary pairs follow three axes: time, an image's rows and its columns.

    Text has the same position on all three. After an image, it goes on from the largest position within that image.
    """

    sections: Annotated[list[Offset], Field(min_length=3, max_length=3)]
    """How many pairs follow each axis."""
    interleaved: Flag = False
    """The axes take pairs in turn, and time has all that are left. Otherwise each axis has one run."""

    def axes(self, pairs: int) -> list[int]:
        """That of each pair."""
        if self.interleaved:
            return [pair % 3 if pair // 3 < self.sections[pair % 3] else 0 for pair in range(pairs)]
        return [axis for axis, count in enumerate(self.sections) for _ in range(min(count, pairs + 1))]


class ImagePromptOptions(Options):
    """How the text model takes an image."""

    processor: Annotated[str, Field(pattern=r"^\w+Processor$")]
    """The class of transformers that prepares the pixels, and writes an image's tokens."""
    token: Offset
    """Each of these tokens takes one of the projector's rows in place of its own."""
    filler: Offset | None = None
    """What anything else that reads the token ids finds there. Left out, the token itself."""
    drop_first: Flag = False
    """The text model does not get the projector's first row."""
    rotary_axes: RotaryAxesOptions | None = None
    """Positions on several axes."""
    both_ways: Literal[False, "all_layers", "windows"] = False
    """Where the tokens of one image see each other, the later ones included: in all layers, or those with a window."""


class TowerEnds(Options):
    """What `vision` takes besides `config`, `norm`, `layer`, `final_norm`, `weights` and `fuzz`."""

    patches: PatchOptions
    """Turns pixels into the residual stream."""
    reads: Layers = Field(default_factory=list)
    """The projector's input, as places in a list of the embedding and then each layer's output. -1 is the last.

    Several are put side by side. Left out, it reads the result of `final_norm`.
    """
    projector: ProjectorOptions = ProjectorOptions()
    """Turns the tower's output into rows for the text model. Its tensors are named in the group `projector`."""
    added: AddedFeatureOptions | None = None
    """Features that are added within the text model."""
    prompt: ImagePromptOptions
    """How the text model takes an image."""
