"""A BERT-style padding mask, `(1 - mask) * -1e9`: fine in float32, and NaN in float16.

mlxnan bisect examples/bert_mask_float16.py
python examples/bert_mask_float16.py --fix     # a constant that float16 can hold
"""

import sys

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim

FIX = "--fix" in sys.argv
BATCH, LENGTH, VOCABULARY, WIDTH = 16, 8, 8, 16


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, 2, bias=False)
        self.attention, self.norm = nn.MultiHeadAttention(WIDTH, 2), nn.LayerNorm(WIDTH)

    def __call__(self, tokens, attention_mask):
        x = self.embed(tokens)
        mask = attention_mask[:, None, None, :].astype(x.dtype)
        bias = (1.0 - mask) * (-1e4 if FIX else -1e9)
        x = self.norm(x + self.attention(x, x, x, bias))
        return self.head(x[:, 0])


def loss_fn(tokens, attention_mask):
    """The label is whether the text, without its padding, holds token 0."""
    labels = ((tokens == 0) & attention_mask).any(axis=1).astype(mx.int32)
    logits = model(tokens, attention_mask).astype(mx.float32)
    return nn.losses.cross_entropy(logits, labels, reduction="mean")


mx.random.seed(0)
model, optimizer = Classifier(), optim.SGD(learning_rate=0.1)
for step in range(1, 201):
    if step == 21:
        model.set_dtype(mx.float16)
    tokens = mx.random.randint(0, VOCABULARY, (BATCH, LENGTH))
    attention_mask = mx.arange(LENGTH) < mx.random.randint(2, LENGTH + 1, (BATCH, 1))
    loss, grads = nn.value_and_grad(model, loss_fn)(tokens, attention_mask)
    optimizer.update(model, grads)
    mx.eval(loss, model.parameters(), optimizer.state)
    if step == 1 or step % 20 == 0:
        print(f"step {step:3}  {model.head.weight.dtype}  loss {loss.item():.4f}")
