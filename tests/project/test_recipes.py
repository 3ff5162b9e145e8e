"""The tutorial and the recipes run, and do what they say."""

import os
import re
import subprocess
import sys
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jtbe
from support import pages
from support.paths import ROOT


def run(name):
    return SimpleNamespace(**pages.run(ROOT / "docs" / name))


def test_the_tutorial(capsys):
    page = run("tutorial.md")
    assert page.auc(page.restored) == page.first_auc
    assert page.second_auc > page.first_auc
    assert page.served_auc == pytest.approx(page.second_auc, abs=1e-3)
    assert set(page.movies.to_numpy()[0]) <= set(page.ratings.movie) - set(page.seen.movie)

    # The page shows what it prints, and says that the last digits may differ.
    text = (ROOT / "docs/tutorial.md").read_text()
    shown = "".join(re.findall(r"```text\n(.*?)```", text, re.DOTALL))
    printed = capsys.readouterr().out
    figures = [list(map(float, re.findall(r"0\.\d{3}", out))) for out in (printed, shown)]
    assert figures[0] == pytest.approx(figures[1], abs=3e-3)
    # The last line is left out, since a near tie could reorder the recommended movies.
    lines = [re.sub(r"0\.\d{3}", "", out).splitlines()[:-1] for out in (printed, shown)]
    assert set(lines[1]) <= set(lines[0])


def test_softmax():
    page = run("recipes/softmax.md")
    assert min(page.hit_rate(page.sampled), page.hit_rate(page.full)) > 0.9

    # Both uses of the tied table get their gradient.
    tables, (history, targets) = page.make_tables(), page.make_batch()

    def dense_loss(weight):
        logits = weight[history].mean(axis=1) @ weight.T
        return -jax.nn.log_softmax(logits)[np.arange(len(targets)), targets].mean()

    loss, expected = jax.jit(jax.value_and_grad(dense_loss))(tables.weight("item"))
    _, (_, sparse) = jax.jit(jtbe.sparse_value_and_grad(page.full_loss))(tables, history, targets)
    np.testing.assert_allclose(sparse.merged("item")[1], expected, atol=1e-7)

    # If the negatives come in exact proportion to their probability, logQ recovers the full loss,
    # up to a constant and to the target's own share of the sum, which is about 1 / ITEMS.
    counts = np.round(page.popularity * 20_000).astype(int)
    negatives = np.repeat(np.arange(page.ITEMS), counts)
    sampled = jax.jit(page.sampled_loss)(tables, history, targets, negatives)
    np.testing.assert_allclose(sampled, loss + np.log(counts[targets]).mean(), atol=0.01)


def test_mixed_precision():
    page = run("recipes/mixed-precision.md")
    assert page.loss < 0.01

    params = page.make_params()
    ids, labels = page.ids, 5 * np.sin(page.ids).sum(axis=-1)
    weight = np.array(params["tables"].weight("item"))

    def whole_batch_loss(weight, w):
        return jnp.square(weight[ids].sum(axis=2) @ w - labels).mean()

    grads = jax.jit(jax.grad(whole_batch_loss, (0, 1)))(weight, jnp.ones(16))
    norm = optax.tree.norm(grads)
    assert norm > 2 * page.MAX_NORM
    params, opt_state, _ = page.train_step(params, page.tx.init(params["dense"]), ids, labels)
    step = weight - params["tables"].weight("item")
    np.testing.assert_allclose(step, grads[0] * page.MAX_NORM / norm, atol=1e-4)

    # These labels are finite, but their gradient overflows float16.
    before = jax.tree.map(np.array, (params, opt_state))
    *after, _ = page.train_step(params, opt_state, ids, 1e6 * labels)
    jax.tree.map(np.testing.assert_array_equal, tuple(after), before)
    jtbe.assert_in_place(page.train_step, *after, ids, labels)

    def nnx_arrays():
        state = nnx.state((page.model, page.optimizer), nnx.Not(nnx.RngState))
        return jax.tree.map(np.array, state)

    assert page.last_loss < 0.2
    before = nnx_arrays()
    page.nnx_step(page.model, page.optimizer, ids, 1e6 * labels)
    jax.tree.map(np.testing.assert_array_equal, nnx_arrays(), before)
    jtbe.assert_in_place(page.nnx_step, page.model, page.optimizer, ids, labels)


def test_a_moving_average():
    page = run("recipes/moving-average.md")
    batch = page.ids, np.sin(page.ids)
    averaged_loss = page.loss_fn(page.averaged, *batch)
    assert averaged_loss < 0.5 * page.loss_fn(page.model, *batch)
    page.train_step(page.model, page.optimizer, page.ids[:64], np.sin(page.ids[:64]))
    assert page.loss_fn(page.averaged, *batch) == averaged_loss


def test_equinox():
    page = run("recipes/equinox.md")
    assert page.loss < 0.01
    assert page.model.tables.step_count == 101


def test_parquet():
    page = run("recipes/parquet.md")
    assert page.tables.step_count == 10_000 // 256
    assert page.loss < 0.6
    ids, _ = next(page.read_batches(page.path, page.shapes))
    history = [id_ for bag in page.columns["history"][:256] for id_ in bag[-8:]]
    expected = [jtbe.hash_ids(page.columns["user"][:256], 10_000), jtbe.hash_ids(history, 100_000)]
    np.testing.assert_array_equal(ids.values[: ids.offsets[-1]], np.concatenate(expected))


def test_a_flat_step_equals_nnxs():
    page = run("recipes/nnx-overhead.md")
    weights = [model.embed.tables.weight("item") for model in (page.trained, page.model)]
    np.testing.assert_allclose(*weights, atol=1e-6)
    assert page.trained.embed.tables.step_count == 300


def test_profiling():
    names = {name.partition(".")[0] for name in run("recipes/profiling.md").milliseconds}
    assert {"jtbe_lookup", "jtbe_update"} <= names


@pytest.mark.torchrec
def test_a_run_through_jtbe_equals_one_in_torchrec_alone(tmp_path):
    import torch
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    text = (ROOT / "docs/recipes/torchrec.md").read_text()
    for name, code in re.findall(r'```py title="(.*?)"\n(.*?)```', text, re.DOTALL):
        (tmp_path / name).write_text(code)
    (commands,) = re.findall(r"```sh\n(.*?)```", text, re.DOTALL)
    torchrun = "torchrun --standalone --nproc-per-node 2 in_torchrec.py"
    commands += f"{torchrun} --load step_1 --save alone_2\n{torchrun} --load alone_2 --save alone_3"
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    # The scripts import each other from their folder.
    environment = os.environ | {"PATH": path, "PYTHONSAFEPATH": ""}
    subprocess.run(["sh", "-ec", commands], cwd=tmp_path, env=environment, check=True, timeout=600)

    def load(name):
        dcp_to_torch_save(tmp_path / name, tmp_path / f"{name}.pt")
        return torch.load(tmp_path / f"{name}.pt")

    torch.testing.assert_close(load("step_3"), load("alone_3"), rtol=1e-5, atol=1e-8)
