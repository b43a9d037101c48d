"""The schema of a spec file. The options of blocks belong to the blocks, and are checked apart."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, StringConstraints

SPEC_VERSION = 1


def listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


Identifier = Annotated[str, StringConstraints(pattern=r"^[\w.-]+$", max_length=200)]
Identifiers = Annotated[list[Identifier], BeforeValidator(listed, json_schema_input_type=Identifier | list[Identifier])]
Texts = Annotated[list[str], BeforeValidator(listed, json_schema_input_type=str | list[str])]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True, protected_namespaces=())


class ConfigRules(Section):
    """Declares the keys of `config.json` that the spec reads. A dot reaches into a nested object."""

    section: Identifier | None = None
    """The object that holds the text model's keys, if a config nests them. `$outer.key` reads a key outside it."""
    required: Identifiers = []
    """Keys with no default."""
    defaults: dict[Identifier, Any] = {}
    """Values for keys that are left out."""
    if_null: dict[Identifier, Any] = {}
    """Values for keys that are null. They also apply to keys that are left out and have no default."""
    aliases: dict[Identifier, Identifiers] = {}
    """Other spellings of a key."""
    per_layer: dict[Identifier, Any] = {}
    """Keys that list a value for each layer. If a config lacks the list, this rule gives each `$layer` its value."""
    layer_overrides: Identifiers = []
    """Keys that `per_layer_config` may change for single layers. A config that changes any other key is refused."""
    derived: dict[Identifier, Any] = {}
    """Named values, computed from the keys. If one has the name of a key, its own rule reads the config's key."""
    rope_by_kind: dict[Identifier, dict[str, Any]] = {}
    """Default rotary settings for each kind of layer, if `rope_parameters` has an entry for each kind."""
    fixed: dict[Identifier, Any] = {}
    """Keys with only one supported value, or a list of them. A config that gives another value is refused."""
    constraints: dict[str, str] = {}
    """Conditions that a config must meet, each with the reason to give when it does not."""
    inert: Identifiers = []
    """Keys that are known not to change the result, though they look as if they might."""


class GgufRules(Section):
    """How to read and write a GGUF file. In `when`, `config` and `fixed`, `$key` is the metadata `<architecture>.key`.

    There, `$outer.key` reads metadata by its full name, and `$config.key` is the result of another rule.
    `$shapes['name']` is a tensor's shape, or null if the file lacks the tensor. `$vectors['name']` is the values of a
    one-dimensional tensor. In the other sections, `$key` is a key of the config, and `$metadata.key` is the result
    of a rule under `metadata`. A rule whose name starts with `_` only serves other rules.
    """

    architecture: Annotated[Identifiers, Field(min_length=1)]
    """The `general.architecture` of the files, or a list of them. It is never inherited, and a GGUF map needs it."""
    when: str | Literal[False] | None = None
    """Picks this spec's files, if several specs have the architecture. False picks none. It is never inherited."""
    config: dict[Identifier, Any]
    """The rule for each config key. A rule that is just `$key` requires it. One that reads `$layer` gives a list."""
    fixed: dict[Identifier, Any] = {}
    """Metadata with only one supported value, or a list of them. A file that gives another value is refused."""
    inert: Texts | dict[str, str] = []
    """Patterns of metadata that cannot change the result, alone or with their reasons. Other metadata is refused."""
    derived: dict[Identifier, Any] = {}
    """Named values for the rules of writing, computed from the config."""
    metadata: dict[Identifier, Any] = {}
    """Metadata to write, beyond the `config` rules that start with `$key`, which run backwards. Null leaves it out."""
    vectors: dict[str, Any] = {}
    """Tensors to write that stand for settings, such as rotary factors: each is a list of numbers, or null."""
    unused: dict[str, Any] = {}
    """Tensors that llama.cpp loads and never uses: each is a shape, or null. They are written as zeros."""
    constraints: dict[str, str] = {}
    """Conditions that a config must meet to be written, each with the reason to give when it does not."""
    cautions: dict[str, str] = {}
    """Conditions that llama.cpp adds. If one does not hold, the file is written, with the reason as a warning."""
    own_head: bool = False
    """Whether the architecture needs `output.weight`. A tied head is then written as a copy."""
    folded: Identifiers = []
    """Config keys that writing multiplies into tensors, under `stored_as`, so that the file need not record them."""
    padded: dict[Identifier, Any] = {}
    """Config keys that count a table's rows, each with the count to write. Added rows repeat the first."""
    in_metadata: Identifiers = []
    """Metadata, by full key, that holds a learned number for each layer. `names` finds it as `blk.{layer}.<key>`."""
    integers: Identifiers = []
    """Metadata that holds a tensor of whole numbers, such as a hash's constants. `names` finds it under that key."""
    names: dict[str, Any]
    """The names of the tensors."""


class Weights(Section):
    """The names of the tensors, in each file format."""

    safetensors: dict[str, Any]
    """For safetensors and PyTorch files."""
    gguf: GgufRules | None = None
    """For GGUF files."""
    mlx: dict[str, Any] | None = None
    """What mlx-lm changes in this family beyond its usual layout. For its files, this is merged over `safetensors`."""


class DraftRules(Section):
    """A multi-token-prediction (MTP) head, which `speculate` loads. It uses the model's embedding and output head.

    Its input is two normalised vectors: the next token's embedding, then the model's last hidden state. The matrix
    `join` projects them to one. The spec's own `layer` and a final norm follow. A weight map names the head's tensors
    under `draft`.
    """

    config: dict[Identifier, Any] = {}
    """Config keys that differ within the MTP head, such as its kind of layer. The head has one layer by default."""


class ChatRules(Section):
    """How the family's answers mark tool calls and thinking."""

    tool_format: Identifier | None = None
    """The [chat format](chat.md#tools) to use if the checkpoint's template does not show one."""
    thinking: Annotated[list[Annotated[str, Field(min_length=1)]], Field(min_length=2, max_length=2)] | None = None
    """The texts that open and close the thinking."""


class TrainingRules(Section):
    """What only [the trainable module](training.md) reads."""

    dropout: dict[Identifier, Identifiers] = {}
    """Where the rate in a config key applies, if not at the usual places for its name.

    A place is `embedding`, `scores`, `activation`, `branches`, or the name of one sublayer. An empty list is none.
    """
    balance: Identifier | None = "router_aux_loss_coef"
    """The config key that weighs the routers' balancing loss. Null if the family has no such loss."""
    z_loss: Identifier | None = None
    """The config key that weighs a loss on the square of each token's logsumexp(logits)."""


class FuzzRules(Section):
    """Steers the fuzzer where the blocks' own ranges would make configs that the reference cannot run."""

    values: dict[Identifier, Annotated[list[Any], Field(min_length=1)]] = {}
    """The values to try for a key, simplest first. Each may be an expression on the other keys."""
    always: Identifiers = []
    """Keys that every drawn config includes."""
    assume: dict[str, str] = {}
    """Conditions that every drawn config meets, each with its reason."""
    unreachable: dict[str, str] = {}
    """Branches that no example can reach, under the names that the report gives them, each with its reason."""


class Header(Section):
    """The keys that identify a spec file. They are not inherited."""

    spec_version: Literal[1]
    """The version of this format."""
    model_type: Identifiers = []
    """The `model_type` of the configs that this spec serves, or a list of them. A fragment has none."""
    architectures: Identifiers = []
    """Class names, by which a config with no `model_type` finds this spec."""
    extends: Texts = []
    """Specs or fragments to start from, by model type or by path. A later one overrides an earlier one."""


class SpecFile(Header):
    """A language-model architecture."""

    config: ConfigRules = ConfigRules()
    """The keys of `config.json` that the spec reads."""
    norm: dict[str, Any]
    """The default norm. Every norm in the model is this one, unless it overrides these options."""
    embedding: dict[str, Any] = {}
    """Turns tokens into the residual stream."""
    residual: dict[str, Any] | None = None
    """A residual rule, such as `hyper_connections`: its `block` and options. Left out, there is one stream."""
    layer: Annotated[dict[Identifier, Any], Field(min_length=1)]
    """The sublayers of a layer, in order, under names of your choice. Each adds its result to the residual stream."""
    final_norm: Any = True
    """The norm after the last layer: true for the default norm, false for none, or the options that differ."""
    head: dict[str, Any] = {}
    """Turns the residual stream into logits."""
    draft: DraftRules | None = None
    """A multi-token-prediction head, which proposes tokens for speculative decoding."""
    vision: dict[str, Any] | None = None
    """A [vision tower](images.md#describing-a-tower) and its projector. It is read when the first image comes."""
    chat: ChatRules = ChatRules()
    """How answers mark tool calls and thinking."""
    training: TrainingRules = TrainingRules()
    """Dropout, and the losses besides that of the next token."""
    weights: Weights
    """The names of the tensors."""
    fuzz: FuzzRules = FuzzRules()
    """Steers the fuzzer."""
