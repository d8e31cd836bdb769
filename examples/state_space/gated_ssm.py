"""A small gated state-space language model: no attention, no positions and no cache."""

import torch
from scan import scan
from torch import nn
from torch.nn import functional as F
from transformers import PretrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutput


class GatedSSMConfig(PretrainedConfig):
    model_type = "gated_ssm"

    def __init__(self, vocab_size=256, hidden_size=128, num_hidden_layers=2, kernel=4, **kwargs):
        self.vocab_size = vocab_size
        self.hidden_size = hidden_size
        self.num_hidden_layers = num_hidden_layers
        self.kernel = kernel
        super().__init__(**kwargs)


class Block(nn.Module):
    """Each channel keeps a running mean of its input, and each token says how fast it fades."""

    def __init__(self, config):
        super().__init__()
        width = config.hidden_size
        self.norm = nn.RMSNorm(width, eps=1e-6)
        self.conv = nn.Conv1d(width, width, config.kernel, groups=width)
        self.expand = nn.Linear(width, 3 * width)
        self.memory = nn.Parameter(torch.linspace(-2, 4, width))
        self.project = nn.Linear(width, width)

    def forward(self, hidden):
        # Padding on the left alone keeps the convolution causal.
        recent = F.pad(self.norm(hidden).transpose(1, 2), (self.conv.kernel_size[0] - 1, 0))
        value, gate, keep = self.expand(self.conv(recent).transpose(1, 2)).chunk(3, dim=-1)
        decay = torch.sigmoid(keep.float() + self.memory)
        state = scan(decay, (1 - decay) * value).to(hidden.dtype)
        return hidden + self.project(state * F.silu(gate))


class GatedSSM(PreTrainedModel):
    config_class = GatedSSMConfig

    def __init__(self, config):
        super().__init__(config)
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(Block(config) for _ in range(config.num_hidden_layers))
        self.norm = nn.RMSNorm(config.hidden_size, eps=1e-6)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()

    def _init_weights(self, module):
        """torch's own initialisation suits every layer."""

    def forward(self, input_ids, **unused):
        hidden = self.embed_tokens(input_ids)
        for layer in self.layers:
            hidden = layer(hidden)
        return CausalLMOutput(logits=self.lm_head(self.norm(hidden)))
