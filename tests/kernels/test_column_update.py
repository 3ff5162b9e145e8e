"""The passes of an update on column shards take the step that whole rows do."""

import pytest

from support import column_shards, sweeps
from support.cases import VARIANTS

pytestmark = [pytest.mark.arithmetic, pytest.mark.asan]

DTYPES = ["float32", "bfloat16", "float16", "float8_e4m3fn", "int8"]


# The last of three shards of 13 columns has padding, and the last of four of 5 has nothing else.
@pytest.mark.parametrize(("dim", "shards"), [(13, 3), (5, 4), (128, 2)])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("rule", [key for key in VARIANTS if key != "frozen"])
@sweeps.sample(4, on=("xla", *sweeps.CPU_BUILDS))
@sweeps.each_value()
def test_every_rule_and_dtype(backend, rule, dtype, dim, shards):
    column_shards.check_steps(backend, VARIANTS[rule], dtype, dim, shards)


@pytest.mark.tsan
@pytest.mark.parametrize(("optimizer", "dtype"), [("rowwise", "float32"), ("partial_lamb", "int8")])
def test_a_row_whose_terms_span_chunks_and_threads(backend, optimizer, dtype):
    column_shards.check_steps(backend, [optimizer], dtype, 16, 2, bags=4000, steps=1)
