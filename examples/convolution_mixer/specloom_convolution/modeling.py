"""The reference: any module that is built from a config and returns logits will do."""

import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedConfig


class ConvolutionConfig(PreTrainedConfig):
    model_type = "convolution_lm"

    vocab_size: int = 1000
    hidden_size: int = 256
    num_hidden_layers: int = 4
    channels: int = 512
    taps: int = 4
    norm_eps: float = 1e-5


class Layer(nn.Module):
    def __init__(self, config: ConvolutionConfig) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(config.hidden_size, config.norm_eps)
        self.widen = nn.Linear(config.hidden_size, config.channels, bias=False)
        self.conv = nn.Conv1d(config.channels, config.channels, config.taps, groups=config.channels)
        self.narrow = nn.Linear(config.channels, config.hidden_size, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        padded = F.pad(self.widen(self.norm(x)).mT, (self.conv.kernel_size[0] - 1, 0))
        return x + self.narrow(F.silu(self.conv(padded)).mT)


class ConvolutionLM(nn.Module):
    config_class = ConvolutionConfig

    def __init__(self, config: ConvolutionConfig) -> None:
        super().__init__()
        self.config = config
        self.table = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(Layer(config) for _ in range(config.num_hidden_layers))
        self.norm = nn.RMSNorm(config.hidden_size, config.norm_eps)
        self.head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)

    def forward(self, input_ids: Tensor) -> Tensor:
        x = self.table(input_ids)
        for layer in self.layers:
            x = layer(x)
        return self.head(self.norm(x))
