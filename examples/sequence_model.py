"""Predicts the next movie that a user will like from the order of their history, in Flax Linen.

An unpooled lookup gives a row for each movie in a ragged history, and attention reads them in
order. movielens.py credits the data.
"""

import argparse

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from movielens_data import HISTORY_LENGTH, Examples, load
from tqdm import tqdm

import jtbe

DIM = 32
BATCH_SIZE = 256
NEGATIVES = 31

Inputs = dict[str, jtbe.Jagged | np.ndarray]


class NextMovie(nn.Module):
    items: int

    @nn.compact
    def __call__(self, inputs: Inputs) -> jax.Array:
        """Scores `[users, candidates]`."""
        unpooled = jtbe.FeatureSpec("item", pooling=None)
        rows = jtbe.linen.EmbeddingBag(
            tables={"item": jtbe.TableSpec(self.items, DIM)},
            features={"history": unpooled, "candidates": unpooled},
            optimizer=jtbe.optim.rowwise_adagrad(0.1),
        )(inputs)
        x, mask = inputs["history"].to_padded(rows["history"], HISTORY_LENGTH)
        x += self.param("positions", nn.initializers.normal(0.02), (1, HISTORY_LENGTH, DIM))
        attention = nn.MultiHeadDotProductAttention(num_heads=2)
        user = x[:, 0] + attention(x[:, :1], x, mask=mask[:, None, None])[:, 0]
        user += nn.Dense(DIM)(nn.relu(nn.Dense(DIM)(user)))
        return jnp.einsum("ud,ucd->uc", user, rows["candidates"])


def make_inputs(liked: Examples, items: int, rng: np.random.Generator) -> Inputs:
    """The history runs from the latest movie back. The first candidate is the liked one."""
    history = liked.ids["history"][:, ::-1]
    negatives = rng.integers(0, items, (len(history), NEGATIVES))
    return {
        "history": jtbe.Jagged.from_padded(history, capacity=history.size),
        "candidates": np.column_stack([liked.ids["item"], negatives]),
    }


@jax.jit(donate_argnums=0)
def train_step(state: jtbe.linen.TrainState, inputs: Inputs) -> jtbe.linen.TrainState:
    def loss_fn(variables: dict) -> jax.Array:
        return -jax.nn.log_softmax(state.apply_fn(variables, inputs))[:, 0].mean()

    _, grads = jtbe.value_and_grad(loss_fn)(state.params)
    return state.apply_gradients(grads=grads)


@jax.jit
def hit_rate(state: jtbe.linen.TrainState, inputs: Inputs) -> jax.Array:
    return (state.apply_fn(state.params, inputs).argmax(axis=1) == 0).mean()


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=500, help="default: %(default)s")
    args = parser.parse_args(argv)

    data, rng = load(), np.random.default_rng(0)
    train, test = (
        examples.take((examples.label == 1) & (examples.ids["history"][:, 0] != -1))
        for examples in (data.train, data.test)
    )
    model = NextMovie(items := data.table_rows["item"])
    # The variables hold the tables, in a collection beside "params".
    variables = model.init(jax.random.key(0), make_inputs(train.take(slice(1)), items, rng))
    state = jtbe.linen.TrainState.create(
        apply_fn=model.apply, params=variables, tx=optax.adam(1e-3)
    )
    for _ in tqdm(range(args.steps), unit="step"):
        liked = train.take(rng.integers(0, len(train.label), BATCH_SIZE))
        state = train_step(state, make_inputs(liked, items, rng))
    hits = hit_rate(state, make_inputs(test, items, rng))
    print(f"the liked movie ranks first of {NEGATIVES + 1} in {hits:.1%} of test cases")


if __name__ == "__main__":
    main()
