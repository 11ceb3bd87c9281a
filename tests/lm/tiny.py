"""Tiny mlx-lm models with random weights, as folders that mlx-lm's commands take."""

import importlib
import json

import mlx.core as mx
from mlx.utils import tree_flatten

VOCABULARY = 48
_BASE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "max_position_embeddings": 4096,
    "rope_theta": 1e4,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
}
_EXPERTS = {
    "num_experts": 4,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 64,
    "decoder_sparse_step": 1,
    "mlp_only_layers": [],
    "norm_topk_prob": True,
}
_STATES = {
    "state_size": 32,
    "conv_kernel": 4,
    "use_bias": False,
    "use_conv_bias": True,
    "time_step_rank": 4,
    "layer_norm_epsilon": 1e-5,
    "n_groups": 1,
}
_WINDOWED = {"sliding_window": 4, "sliding_window_pattern": 2}
ARCHITECTURES = {
    "llama": {},
    "qwen2": {},
    "qwen3": {},
    "phi3": {},
    "gemma2": {},
    "starcoder2": {},
    "olmo2": {},
    "gemma3_text": _WINDOWED,
    "cohere2": _WINDOWED,
    "gpt_oss": _EXPERTS | _WINDOWED,
    "mixtral": _EXPERTS,
    "qwen2_moe": _EXPERTS,
    "qwen3_moe": _EXPERTS,
    "olmoe": _EXPERTS,
    "deepseek_v3": _EXPERTS
    | {"n_routed_experts": 4, "n_shared_experts": 1, "n_group": 2, "topk_group": 1}
    | {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8}
    | {"v_head_dim": 8, "num_key_value_heads": 2},
    "mamba": _STATES,
    "mamba2": _STATES | {"num_heads": 2, "time_step_limit": (0.0, 100.0)},
    "jamba": _EXPERTS
    | {"attn_layer_offset": 1, "attn_layer_period": 2, "expert_layer_offset": 0}
    | {"expert_layer_period": 2, "mamba_d_conv": 4, "mamba_d_state": 8, "mamba_expand": 2},
    "recurrent_gemma": {"attention_bias": False, "conv1d_width": 4, "logits_soft_cap": 30.0}
    | {"attention_window_size": 4, "block_types": ["recurrent", "attention"]},
    "qwen3_next": _EXPERTS
    | {"linear_num_value_heads": 2, "linear_num_key_heads": 2, "linear_key_head_dim": 32}
    | {"linear_value_head_dim": 32, "linear_conv_kernel_dim": 4, "partial_rotary_factor": 0.5}
    | {"full_attention_interval": 2},
}


def config(architecture):
    return _BASE | ARCHITECTURES[architecture] | {"model_type": architecture}


def build(architecture="llama"):
    source = importlib.import_module(f"mlx_lm.models.{architecture}")
    mx.random.seed(1)
    model = source.Model(source.ModelArgs.from_dict(config(architecture)))
    model.eval()
    mx.eval(model.parameters())
    return model


def save(folder, architecture="llama", dtype=mx.float32, bits=None, planted=None, more_words=0):
    """`planted` maps a weight's name to an index and the value to put there."""
    from mlx_lm.utils import quantize_model

    model, settings = build(architecture), config(architecture)
    model.set_dtype(dtype)
    if bits:
        model, settings = quantize_model(model, settings, 32, bits)
    weights = dict(tree_flatten(model.parameters()))
    for name, (index, value) in (planted or {}).items():
        weights[name][index] = value
    folder.mkdir()
    mx.save_safetensors(str(folder / "model.safetensors"), weights)
    (folder / "config.json").write_text(json.dumps(settings))
    _save_tokenizer(folder, VOCABULARY + more_words)
    return folder


def _save_tokenizer(folder, size):
    """Its words are t0, t1 and so on. It ends a text with t1."""
    import tokenizers

    words = tokenizers.models.WordLevel({f"t{i}": i for i in range(size)}, unk_token="t0")
    tokenizer = tokenizers.Tokenizer(words)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "t1"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def text(first, length=7):
    return " ".join(f"t{20 + (first + 3 * i) % 25}" for i in range(length))


def save_texts(folder, texts):
    folder.mkdir()
    for name, part in (("train", texts), ("valid", [text(1), text(2)])):
        lines = [json.dumps({"text": each}) for each in part]
        (folder / f"{name}.jsonl").write_text("\n".join(lines))
    return folder
