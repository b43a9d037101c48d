"""The schema of a spec file. The options of blocks belong to the blocks, and are checked apart."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, StringConstraints

SPEC_VERSION = 1


def listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


Name = Annotated[str, StringConstraints(pattern=r"^[\w.-]+$", max_length=200)]
Names = Annotated[list[Name], BeforeValidator(listed, json_schema_input_type=Name | list[Name])]
Texts = Annotated[list[str], BeforeValidator(listed, json_schema_input_type=str | list[str])]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True, protected_namespaces=())


class ConfigRules(Section):
    """Declares the keys of `config.json` that the spec reads. A dot reaches into a nested object."""

    section: Name | None = None
    """The object that holds the text model's keys, where a config has it. `$outer.key` reads around it."""
    required: Names = []
    """Keys with no default."""
    defaults: dict[Name, Any] = {}
    """Values for keys that are left out."""
    if_null: dict[Name, Any] = {}
    """Values for keys that are null, or left out with no default."""
    aliases: dict[Name, Names] = {}
    """Other spellings of a key."""
    per_layer: dict[Name, Any] = {}
    """Keys that list a value for each layer, with the rule on `$layer` that stands in for a missing list."""
    layer_overrides: Names = []
    """Keys to which `per_layer_config` may give another value within a layer. It is refused for any other."""
    derived: dict[Name, Any] = {}
    """Named values. One may take the name of a key, and still read that key itself."""
    rope_by_kind: dict[Name, dict[str, Any]] = {}
    """Where `rope_parameters` has an entry for each kind of layer: the settings that each one falls back on."""
    fixed: dict[Name, Any] = {}
    """Keys that are refused unless absent or of this value, or of one in this list."""
    constraints: dict[str, str] = {}
    """Conditions that a config must meet, each with the reason to give when it does not."""
    inert: Names = []
    """Keys that are known not to change the result, though they look as if they might."""


class GgufRules(Section):
    """How to read a GGUF file. Outside `names`, `$key` is the file's metadata under its architecture's prefix.

    `$outer.key` is any key in full, `$shapes['name']` a tensor's shape or null, and `$vectors['name']` its values.
    """

    architecture: Name
    """The `general.architecture` of the files. It is never inherited, and without it a spec has no GGUF map."""
    when: str | None = None
    """Tells its files from those of another spec with the same architecture. It is never inherited."""
    config: dict[Name, Any]
    """The config's keys. A lone `$key` must be in the file. A `per_layer` key is worked out for each `$layer`."""
    fixed: dict[Name, Any] = {}
    """Metadata that is refused unless absent or of this value, or of one in this list."""
    inert: Texts = []
    """Patterns of metadata that cannot change the result. Any other that the spec does not read is refused."""
    names: dict[str, Any]
    """The names of the tensors."""


class Weights(Section):
    """The names of the tensors, in each file format."""

    safetensors: dict[str, Any]
    """For safetensors and PyTorch files."""
    gguf: GgufRules | None = None
    """For GGUF files."""


class DraftRules(Section):
    """A multi-token-prediction head, which `speculate` loads. It shares the embedding and the output head.

    A row is `join` of two normalised vectors: the next token's, then the main stack's output. The spec's
    own `layer` and a final norm follow. A weight map names the tensors under `draft`.
    """

    config: dict[Name, Any] = {}
    """Values that keys of the config take within the draft, such as its kind of layer. It has one layer by default."""


class ChatRules(Section):
    """How the family's answers mark tool calls and thinking."""

    tool_format: Literal["json", "xml"] | None = None
    """Within `<tool_call>`: a JSON object with `name` and `arguments`, or `<function=>` and `<parameter=>` tags."""
    thinking: Annotated[list[Annotated[str, Field(min_length=1)]], Field(min_length=2, max_length=2)] | None = None
    """The texts that open and close the thinking."""


class FuzzRules(Section):
    """Steers the fuzzer where the blocks' own ranges would make configs that the reference cannot run."""

    values: dict[Name, Annotated[list[Any], Field(min_length=1)]] = {}
    """The values to try for a key, simplest first. Each may be an expression on the other keys."""
    always: Names = []
    """Keys that are never left out."""
    assume: dict[str, str] = {}
    """Conditions that every drawn config meets, each with its reason."""
    unreachable: dict[str, str] = {}
    """Branches that no example can reach, under the names that the report gives them, each with its reason."""


class Header(Section):
    """What a file says of itself. None of it is inherited."""

    spec_version: Literal[1]
    """The version of this format."""
    model_type: Names = []
    """The `model_type` of the configs that this spec serves, or a list of them. A fragment has none."""
    architectures: Names = []
    """Class names, by which a config with no `model_type` finds this spec."""
    extends: Texts = []
    """Specs or fragments to start from, by model type or by path. Later ones win."""


class SpecFile(Header):
    """A language-model architecture."""

    config: ConfigRules = ConfigRules()
    """The keys of `config.json` that the spec reads."""
    norm: dict[str, Any]
    """The norm used at every site that does not say otherwise."""
    embedding: dict[str, Any] = {}
    """Turns tokens into the residual stream."""
    layer: Annotated[dict[Name, Any], Field(min_length=1)]
    """The residual steps of a layer, in order, under names of your choice."""
    final_norm: Any = True
    """The norm after the last layer: true, false, or how it differs from the default."""
    head: dict[str, Any] = {}
    """Turns the residual stream into logits."""
    draft: DraftRules | None = None
    """A head that guesses tokens ahead, for speculation."""
    chat: ChatRules = ChatRules()
    """How answers mark tool calls and thinking."""
    weights: Weights
    """The names of the tensors."""
    fuzz: FuzzRules = FuzzRules()
    """Steers the fuzzer."""
