"""Small models with several residual streams: transformers' own connections, around plain attention and an MLP."""

import torch.nn.functional as F
from torch import nn
from transformers import PreTrainedConfig
from transformers.models.deepseek_v4.modeling_deepseek_v4 import DeepseekV4HyperConnection, DeepseekV4HyperHead
from transformers.models.qwen4.modeling_qwen4 import Qwen4TextGatedResidual

SPEC = """\
spec_version: 1
model_type: streams
extends: parts/{rule}
config: {{required: [width], defaults: {{rms_norm_eps: 1e-6}}}}
norm: {{block: rms_norm, eps: $rms_norm_eps, zero_centered: {centered}}}
layer:
  mixer: {{block: attention, heads: 1, kv_heads: 1, head_dim: $width}}
  ffn: {{block: mlp, width: $width, activation: tanh, branch_scale: 0.5}}
head: {{tied: false}}
final_norm: false
weights:
  safetensors:
    embedding: table
    head: head
    layer:
      prefix: layers.{{layer}}
      mixer: {{q+k+v: qkv, out: out}}
      ffn: {{up: up, down: down}}
"""


def spec(folder, rule, body=""):
    """A file that extends the model's spec. Its body starts on line 4."""
    (folder / "base.yaml").write_text(SPEC.format(rule=rule, centered=str(rule == "gated_streams").lower()))
    path = folder / "mine.yaml"
    path.write_text(f"spec_version: 1\nmodel_type: streams\nextends: base.yaml\n{body}\n")
    return path


class StreamsConfig(PreTrainedConfig):
    model_type = "streams"

    vocab_size: int = 1000
    hidden_size: int = 256
    num_hidden_layers: int = 4
    width: int = 512
    rms_norm_eps: float = 1e-6


class HyperConfig(StreamsConfig):
    hc_mult: int = 4
    hc_eps: float = 1e-6
    hc_sinkhorn_iters: int = 20


class GatedConfig(StreamsConfig):
    hc_count: int = 4
    hc_lowrank: int = 320

    def validate_architecture(self):
        if self.hc_count < 2:
            raise ValueError("there must be at least two streams")


class Branches(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.qkv = nn.Linear(config.hidden_size, 3 * config.width, bias=False)
        self.out = nn.Linear(config.width, config.hidden_size, bias=False)
        self.up = nn.Linear(config.hidden_size, config.width, bias=False)
        self.down = nn.Linear(config.width, config.hidden_size, bias=False)

    def attend(self, x):
        return self.out(F.scaled_dot_product_attention(*self.qkv(x).chunk(3, -1), is_causal=True))

    def think(self, x):
        return 0.5 * self.down(self.up(x).tanh())


class HyperLayer(Branches):
    def __init__(self, config):
        super().__init__(config)
        self.attn_hc = DeepseekV4HyperConnection(config)
        self.ffn_hc = DeepseekV4HyperConnection(config)

    def forward(self, streams):
        for connection, branch in ((self.attn_hc, self.attend), (self.ffn_hc, self.think)):
            write, mix, x = connection(streams)
            streams = (write[..., None] * branch(x)[:, :, None] + mix.mT @ streams.float()).to(x.dtype)
        return streams


class GatedLayer(Branches):
    def __init__(self, config):
        super().__init__(config)
        self.attn_hyper_connection = Qwen4TextGatedResidual(config)
        self.mlp_hyper_connection = Qwen4TextGatedResidual(config)

    def forward(self, streams):
        for connection, branch in ((self.attn_hyper_connection, self.attend), (self.mlp_hyper_connection, self.think)):
            x, _, write = connection(streams)
            streams = streams + (write[..., None] * branch(x)[:, :, None]).flatten(2)
        return streams


class Model(nn.Module):
    def __init__(self, config, layer):
        super().__init__()
        self.config = config
        self.table = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(layer(config) for _ in range(config.num_hidden_layers))
        self.head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)

    def through_layers(self, streams):
        for layer in self.layers:
            streams = layer(streams)
        return streams


class HyperModel(Model):
    config_class = HyperConfig

    def __init__(self, config):
        super().__init__(config, HyperLayer)
        self.hc_head = DeepseekV4HyperHead(config)

    def forward(self, input_ids):
        streams = self.table(input_ids)[:, :, None].repeat(1, 1, self.config.hc_mult, 1)
        return self.head(self.hc_head(self.through_layers(streams)))


class GatedModel(Model):
    config_class = GatedConfig

    def __init__(self, config):
        super().__init__(config, GatedLayer)
        self.hyper_connection_mixer = Qwen4TextGatedResidual(config, use_combine=False)

    def forward(self, input_ids):
        streams = self.table(input_ids).repeat(1, 1, self.config.hc_count)
        return self.head(self.hyper_connection_mixer(self.through_layers(streams)))


MODELS = {"hyper_connections": HyperModel, "gated_streams": GatedModel}
