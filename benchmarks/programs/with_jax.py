"""Gradient descent in JAX. It keeps its log in /tmp, on the disk of the node."""

from pathlib import Path

import jax
import numpy
from common import BATCH, STEPS, WIDTH, end_step, print_result


def loss_of(weights: list[jax.Array], batch: jax.Array) -> jax.Array:
    return ((jax.nn.gelu(batch @ weights[0]) @ weights[1] - batch) ** 2).mean()


@jax.jit
def train_step(weights: list[jax.Array], step: int) -> tuple[list[jax.Array], jax.Array]:
    batch = jax.random.normal(jax.random.key(step), (BATCH, WIDTH))
    loss, gradients = jax.value_and_grad(loss_of)(weights, batch)
    return jax.tree.map(lambda weight, gradient: weight - gradient, weights, gradients), loss


weights = list(jax.random.normal(jax.random.key(STEPS), (2, WIDTH, WIDTH)) / WIDTH)
with Path("/tmp/train.log").open("w") as log:
    for step in range(STEPS):
        weights, loss = train_step(weights, step)
        print("step", step, float(loss), file=log, flush=True)
        end_step(step, loss)
device = "cuda" if jax.default_backend() == "gpu" else "cpu"
print_result(device, (numpy.asarray(each).tobytes() for each in weights))
