"""An oracle for Llama-Nemotron, made of transformers' Llama layers. Importing registers it."""

import copy
import math

import torch
from transformers import AutoConfig, AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM
from transformers.models.llama.modeling_llama import LlamaAttention, LlamaMLP


def _layer(group=None, mult=None):
    attention = {"no_op": not group, "n_heads_in_group": group}
    return {"attention": attention, "ffn": {"no_op": not mult, "ffn_mult": mult}}


class DeciLMConfig(LlamaConfig):
    model_type = "nemotron-nas"

    def __post_init__(self, **fields):
        blocks = [_layer(2, 5.25), _layer(None, 7.0), _layer(4, None), _layer(None, 0.5)]
        self.block_configs = fields.pop("block_configs", None) or blocks * 8
        super().__post_init__(**fields)


class _NoAttention(torch.nn.Module):
    def forward(self, hidden_states, **_):
        return torch.zeros_like(hidden_states), None


class _NoMLP(torch.nn.Module):
    def forward(self, hidden_states):
        return torch.zeros_like(hidden_states)


class DeciLMForCausalLM(LlamaForCausalLM):
    config_class = DeciLMConfig

    def __init__(self, config):
        super().__init__(config)
        for index, layer in enumerate(self.model.layers):
            own, block = copy.copy(config), config.block_configs[index]
            if group := block["attention"]["n_heads_in_group"]:
                own.num_key_value_heads = config.num_attention_heads // group
                layer.self_attn = LlamaAttention(own, index)
            else:
                layer.input_layernorm, layer.self_attn = torch.nn.Identity(), _NoAttention()
            if mult := block["ffn"]["ffn_mult"]:
                own.intermediate_size = 256 * math.ceil(int(2 * mult * own.hidden_size / 3) / 256)
                layer.mlp = LlamaMLP(own)
            else:
                layer.post_attention_layernorm, layer.mlp = torch.nn.Identity(), _NoMLP()


AutoConfig.register(DeciLMConfig.model_type, DeciLMConfig)
AutoModelForCausalLM.register(DeciLMConfig, DeciLMForCausalLM)
