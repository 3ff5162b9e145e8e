"""Trains a two-tower retrieval model on MovieLens, with sampled negatives.

One lookup serves both towers. With variable batch sizes, a user's features are looked up once, and
not once for each of that user's candidates. movielens.py credits the data.
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from movielens_data import Examples, load
from tqdm import tqdm

import jtbe

DIM = 32
BATCH_SIZE = 256
NEGATIVES = 31


class TwoTowers(nnx.Module):
    def __init__(self, table_rows: dict[str, int], rngs: nnx.Rngs) -> None:
        self.embed = jtbe.EmbeddingBag(
            tables={name: jtbe.TableSpec(table_rows[name], DIM) for name in ("user", "item")},
            features={"user": "user", "history": jtbe.FeatureSpec("item", "mean"), "item": "item"},
            optimizer=jtbe.optim.rowwise_adagrad(0.1),
            rngs=rngs,
        )
        self.user_tower = nnx.Linear(2 * DIM, DIM, rngs=rngs)
        self.item_tower = nnx.Linear(DIM, DIM, rngs=rngs)

    def __call__(self, batch: jtbe.Batch) -> jax.Array:
        """Scores `[users, candidates]`."""
        (out,) = jtbe.split_batch(self.embed, batch, self.embed(batch))
        users = self.user_tower(jnp.concatenate([out["user"], out["history"]], axis=1))
        items = self.item_tower(out["item"]).reshape(len(users), -1, DIM)
        return jnp.einsum("ud,ucd->uc", users, items)


def make_batch(liked: Examples, items: int, rng: np.random.Generator) -> jtbe.Batch:
    """Each user's first candidate is a movie that they liked. The others are drawn at random."""
    negatives = rng.integers(0, items, (len(liked.label), NEGATIVES))
    ids = {
        "user": liked.ids["user"],
        "history": liked.ids["history"],
        "item": np.column_stack([liked.ids["item"], negatives]).ravel(),
    }
    # A fixed capacity, so that every batch of one size shares a compilation.
    capacity = sum(values.size for values in ids.values())
    return jtbe.Batch.from_padded(ids, capacity, batch_sizes="auto")


def loss_fn(model: TwoTowers, batch: jtbe.Batch) -> jax.Array:
    return -jax.nn.log_softmax(model(batch))[:, 0].mean()


@nnx.jit(donate_argnums=(0, 1))
def train_step(model: TwoTowers, optimizer: nnx.Optimizer, batch: jtbe.Batch) -> jax.Array:
    loss, grads = jtbe.value_and_grad(loss_fn)(model, batch)
    optimizer.update(model, grads)
    return loss


@jax.jit
def hit_rate(model: TwoTowers, batch: jtbe.Batch) -> jax.Array:
    return (model(batch).argmax(axis=1) == 0).mean()


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=500, help="default: %(default)s")
    args = parser.parse_args(argv)

    data, rng = load(), np.random.default_rng(0)
    train, test = (examples.take(examples.label == 1) for examples in (data.train, data.test))
    items = data.table_rows["item"]
    model = TwoTowers(data.table_rows, nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.adam(1e-3), wrt=nnx.Param)
    for _ in tqdm(range(args.steps), unit="step"):
        liked = train.take(rng.integers(0, len(train.label), BATCH_SIZE))
        train_step(model, optimizer, make_batch(liked, items, rng))
    hits = hit_rate(model, make_batch(test, items, rng))
    print(f"the liked movie ranks first of {NEGATIVES + 1} in {hits:.1%} of test cases")


if __name__ == "__main__":
    main()
