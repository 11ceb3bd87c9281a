"""Right ports of four of transformers' models, with tiny random weights.

Llama is mlx-lm's, with transformers' names. The others name and nest their modules in their own
way. Each function returns a new port, the reference, and the arguments of `compare`.
"""

import functools
import re

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import torch
import transformers

IDS = np.random.default_rng(0).integers(1, 96, (2, 7))


@functools.cache
def reference(name, config, **sizes):
    torch.manual_seed(0)
    model = getattr(transformers, name)(getattr(transformers, config)(**sizes)).eval()
    with torch.no_grad():  # as after training, so that no norm or bias is the identity
        for key, value in model.state_dict().items():
            if value.ndim == 1:
                value += 0.2 * (torch.rand_like if "var" in key else torch.randn_like)(value)
    return model


def load(port, model, *renames):
    weights = {}
    for key, tensor in model.state_dict().items():
        for old, new in renames:
            key = re.sub(old, new, key)
        if "num_batches" not in key:
            array = mx.array(tensor.numpy())
            weights[key] = mx.moveaxis(array, 1, -1) if array.ndim > 2 else array
    return port.load_weights(list(weights.items())).eval()


def llama(tied=False):
    from mlx_lm.models.llama import Model, ModelArgs

    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "vocab_size": 96}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "rms_norm_eps": 1e-5}
    sizes |= {"tie_word_embeddings": tied}
    model = reference("LlamaForCausalLM", "LlamaConfig", initializer_range=0.1, **sizes)
    port = Model(ModelArgs("llama", **sizes))
    weights = port.sanitize({k: mx.array(x.numpy()) for k, x in model.state_dict().items()})
    return port.load_weights(list(weights.items())).eval(), model, (IDS,), {}


class Attention(nn.Module):
    def __init__(self, key_bias=True):
        super().__init__()
        self.q, self.k = nn.Linear(64, 64), nn.Linear(64, 64, bias=key_bias)
        self.v, self.out = nn.Linear(64, 64), nn.Linear(64, 64)
        self.scale = 16**-0.5

    def split(self, x):
        return x.reshape(*x.shape[:2], 4, 16).transpose(0, 2, 1, 3)

    def join(self, x):
        return x.transpose(0, 2, 1, 3).flatten(2)

    def __call__(self, x, memory, mask=None):
        q, k, v = map(self.split, (self.q(x), self.k(memory), self.v(memory)))
        y = mx.fast.scaled_dot_product_attention(q, k, v, scale=self.scale, mask=mask)
        return self.out(self.join(y))


class BertLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.attn, self.up, self.down = Attention(), nn.Linear(64, 96), nn.Linear(96, 64)
        self.ln1, self.ln2 = nn.LayerNorm(64, 1e-12), nn.LayerNorm(64, 1e-12)
        self.act, self.drop = nn.gelu, nn.Dropout(0.1)

    def __call__(self, x, mask):
        x = self.ln1(x + self.attn(x, x, mask))
        return self.ln2(x + self.drop(self.down(self.act(self.up(x)))))


class Bert(nn.Module):
    def __init__(self):
        super().__init__()
        self.word, self.position = nn.Embedding(96, 64), nn.Embedding(16, 64)
        self.token_type, self.ln = nn.Embedding(2, 64), nn.LayerNorm(64, 1e-12)
        self.blocks, self.pool = [BertLayer(), BertLayer()], nn.Linear(64, 64)
        self.first = 0

    def __call__(self, ids, attention_mask):
        positions = mx.arange(ids.shape[1])[None] + self.first
        x = self.ln(self.word(ids) + self.token_type(0 * ids) + self.position(positions))
        for block in self.blocks:
            x = block(x, attention_mask[:, None, None] > 0)
        return x, mx.tanh(self.pool(x[:, 0]))


def bert():
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "vocab_size": 96}
    sizes |= {"num_attention_heads": 4, "max_position_embeddings": 16, "initializer_range": 0.1}
    model = reference("BertModel", "BertConfig", **sizes)
    port = load(
        Bert(),
        model,
        (r"embeddings\.(\w+)_embeddings", r"\1"),
        ("embeddings.LayerNorm", "ln"),
        ("encoder.layer", "blocks"),
        (r"attention.self.(.)\w+", r"attn.\1"),
        ("attention.output.dense", "attn.out"),
        ("attention.output.LayerNorm", "ln1"),
        ("intermediate.dense", "up"),
        ("output.dense", "down"),
        ("output.LayerNorm", "ln2"),
        ("pooler.dense", "pool"),
    )
    mask = np.arange(7) < np.array([[7], [4]])
    return port, model, (), {"input_ids": IDS, "attention_mask": mask.astype(int)}


class ConvNorm(nn.Module):
    def __init__(self, inputs, outputs, size, stride=1):
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
        self.bn = nn.BatchNorm(outputs)

    def __call__(self, x):
        return self.bn(self.conv(x))


class Residual(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.a, self.b = ConvNorm(inputs, outputs, 3, stride), ConvNorm(outputs, outputs, 3)
        self.skip = ConvNorm(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def __call__(self, x):
        return nn.relu(self.b(nn.relu(self.a(x))) + self.skip(x))


class ResNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.pool = ConvNorm(3, 8, 7, 2), nn.MaxPool2d(3, 2, 1)
        self.blocks, self.head = [Residual(8, 8, 1), Residual(8, 32, 2)], nn.Linear(32, 10)

    def __call__(self, x):
        x = self.pool(nn.relu(self.stem(x)))
        for block in self.blocks:
            x = block(x)
        return self.head(x.mean((1, 2)))


def resnet():
    sizes = {"embedding_size": 8, "hidden_sizes": (8, 32), "depths": (1, 1), "num_labels": 10}
    model = reference("ResNetForImageClassification", "ResNetConfig", layer_type="basic", **sizes)
    port = load(
        ResNet(),
        model,
        ("resnet.embedder.embedder", "stem"),
        (r"resnet.encoder.stages.(\d).layers.0", r"blocks.\1"),
        ("layer.0", "a"),
        ("layer.1", "b"),
        ("shortcut", "skip"),
        ("convolution", "conv"),
        ("normalization", "bn"),
        ("classifier.1", "head"),
    )
    # The first block's values are 8 x 8 x 8, so that no shape tells where the channels are.
    return port, model, (torch.randn(2, 3, 32, 32, generator=torch.manual_seed(1)),), {}


class WhisperLayer(nn.Module):
    def __init__(self, crosses):
        super().__init__()
        self.self_attn, self.self_attn_layer_norm = Attention(False), nn.LayerNorm(64)
        if crosses:
            self.encoder_attn, self.encoder_attn_layer_norm = Attention(False), nn.LayerNorm(64)
        self.fc1, self.fc2 = nn.Linear(64, 96), nn.Linear(96, 64)
        self.final_layer_norm = nn.LayerNorm(64)

    def __call__(self, x, memory=None, mask=None):
        y = self.self_attn_layer_norm(x)
        x = x + self.self_attn(y, y, mask)
        if memory is not None:
            x = x + self.encoder_attn(self.encoder_attn_layer_norm(x), memory)
        return x + self.fc2(nn.gelu(self.fc1(self.final_layer_norm(x))))


class WhisperEncoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.conv2 = nn.Conv1d(8, 64, 3, padding=1), nn.Conv1d(64, 64, 3, 2, 1)
        self.positions = mx.zeros((12, 64))
        self.layers, self.layer_norm = [WhisperLayer(False)], nn.LayerNorm(64)

    def __call__(self, mel):
        x = nn.gelu(self.conv2(nn.gelu(self.conv1(mel)))) + self.positions
        return self.layer_norm(self.layers[0](x))


class WhisperDecoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed_tokens, self.positions = nn.Embedding(96, 64), mx.zeros((16, 64))
        self.layers, self.layer_norm = [WhisperLayer(True)], nn.LayerNorm(64)
        self.mask = "causal"

    def __call__(self, tokens, memory):
        x = self.embed_tokens(tokens) + self.positions[: tokens.shape[1]]
        return self.layer_norm(self.layers[0](x, memory, self.mask))


class Whisper(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = WhisperEncoder(), WhisperDecoder()

    def __call__(self, mel, tokens):
        return self.decoder(tokens, self.encoder(mel))


def whisper():
    sizes = {"d_model": 64, "num_mel_bins": 8, "vocab_size": 96, "init_std": 0.1}
    sizes |= {"max_source_positions": 12, "max_target_positions": 16}
    for part in "encoder", "decoder":
        sizes |= {f"{part}_layers": 1, f"{part}_attention_heads": 4, f"{part}_ffn_dim": 96}
    sizes |= dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"], 0)
    model = reference("WhisperModel", "WhisperConfig", decoder_start_token_id=0, **sizes)
    port = load(Whisper(), model, ("_proj", ""), ("embed_positions.weight", "positions"))
    mel = np.random.default_rng(0).standard_normal((2, 8, 24), np.float32)
    return port, model, (mel,), {"decoder_input_ids": IDS}
