"""One label past the vocabulary, late in training. MLX reads what lies beside the logits.

python examples/label_past_vocabulary.py
python examples/label_past_vocabulary.py --fix     # skip that batch, and go on
"""

import sys

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim

import mlxnan

FIX = "--fix" in sys.argv
VOCABULARY, WIDTH = 50, 16

mx.random.seed(0)
model = nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY))
optimizer = optim.SGD(learning_rate=2.0)
state = [model.state, optimizer.state]


def loss_fn(tokens, labels):
    return nn.losses.cross_entropy(model(tokens), labels, reduction="mean")


@mlxnan.compile(inputs=state, outputs=state, strict=True, on_nan="skip" if FIX else "raise")
def train_step(tokens, labels):
    loss, grads = nn.value_and_grad(model, loss_fn)(tokens, labels)
    optimizer.update(model, grads)
    return loss


for step in range(1, 301):
    tokens = mx.random.randint(0, VOCABULARY, (8, 12))
    labels = (tokens + 1) % VOCABULARY
    if step == 270:
        labels[5, 7] = VOCABULARY  # a token that was added to the tokenizer, and not to the model
    loss = train_step(tokens, labels)
    if step == 1 or step % 50 == 0:
        print(f"step {step:3}  loss {loss.item():.4f}")
