"""Qwen3's mathematics, under other names for every tensor and config key: a user's own modeling file."""

import torch
import torch.nn.functional as F
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.activations import ACT2FN
from transformers.modeling_outputs import CausalLMOutput


class WeftConfig(PreTrainedConfig):
    model_type = "weft"

    def __init__(
        self,
        symbols=500,
        width=192,
        depth=3,
        readers=8,
        writers=2,
        strand=32,
        spread=320,
        nonlinearity="silu",
        tiny=1e-6,
        rotary_base=1e6,
        reach=4096,
        **others,
    ):
        self.symbols, self.width, self.depth, self.spread = symbols, width, depth, spread
        self.readers, self.writers, self.strand = readers, writers, strand
        self.nonlinearity, self.tiny, self.rotary_base, self.reach = nonlinearity, tiny, rotary_base, reach
        super().__init__(**others)


class Level(nn.Module):
    def __init__(self, size, eps):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.ones(size)), eps

    def forward(self, x):
        return F.rms_norm(x.float(), self.weight.shape, self.weight.float(), self.eps).to(x.dtype)


def plain(inputs, outputs):
    return nn.Linear(inputs, outputs, bias=False)


class Look(nn.Module):
    def __init__(self, c):
        super().__init__()
        self.c = c
        self.carry, self.offer = plain(c.width, c.writers * c.strand), plain(c.width, c.writers * c.strand)
        self.ask, self.merge = plain(c.width, c.readers * c.strand), plain(c.readers * c.strand, c.width)
        self.even_offer, self.even_ask = Level(c.strand, c.tiny), Level(c.strand, c.tiny)

    def turned(self, x):
        half = self.c.strand // 2
        angles = torch.arange(x.shape[2])[:, None] * self.c.rotary_base ** (-torch.arange(half) / half)
        pairs = torch.complex(*x.float().chunk(2, -1)) * torch.polar(torch.ones_like(angles), angles)
        return torch.cat([pairs.real, pairs.imag], -1).to(x.dtype)

    def forward(self, x):
        v, k, q = (p(x).unflatten(-1, (-1, self.c.strand)).transpose(1, 2) for p in (self.carry, self.offer, self.ask))
        k, q = self.turned(self.even_offer(k)), self.turned(self.even_ask(q))
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return self.merge(mixed.transpose(1, 2).flatten(2))


class Think(nn.Module):
    def __init__(self, c):
        super().__init__()
        self.lift, self.valve, self.sink = plain(c.width, c.spread), plain(c.width, c.spread), plain(c.spread, c.width)
        self.act = ACT2FN[c.nonlinearity]

    def forward(self, x):
        return self.sink(self.lift(x) * self.act(self.valve(x)))


class Row(nn.Module):
    def __init__(self, c):
        super().__init__()
        self.second, self.first = Level(c.width, c.tiny), Level(c.width, c.tiny)
        self.look, self.think = Look(c), Think(c)

    def forward(self, x):
        x = x + self.look(self.first(x))
        return x + self.think(self.second(x))


class WeftForCausalLM(PreTrainedModel):
    config_class = WeftConfig

    def __init__(self, config):
        super().__init__(config)
        self.spool = nn.Embedding(config.symbols, config.width)
        self.rows = nn.ModuleList(Row(config) for _ in range(config.depth))
        self.last, self.speak = Level(config.width, config.tiny), plain(config.width, config.symbols)
        self.post_init()

    def forward(self, input_ids, **others):
        x = self.spool(input_ids)
        for row in self.rows:
            x = row(x)
        return CausalLMOutput(logits=self.speak(self.last(x)))
