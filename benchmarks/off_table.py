"""Benchmarks jtbe against itself away from the five workloads, and prints Markdown tables.

shapes   ragged bags, one table or one id that takes most ids, and dict inputs
cores    a step on one core, against all of them
nnx      a whole NNX step through jtbe.value_and_grad, against vjp and update
fixed    what does not grow with the ids: a tiny lookup, and compiling a step on 1,000 tables
scaling  time and workspace at ten times the ids
hashing  hash_ids on a million raw ids
model    a whole DLRM-DCNv2 step, against the same model on nnx.Embed with optax
"""

from against_itself import harness, inputs, models, scaling

BENCHMARKS = {
    "shapes": inputs.benchmark_shapes,
    "cores": scaling.benchmark_cores,
    "nnx": models.benchmark_nnx,
    "fixed": scaling.benchmark_fixed,
    "scaling": scaling.benchmark_scaling,
    "hashing": inputs.benchmark_hashing,
    "model": models.benchmark_model,
}

if __name__ == "__main__":
    harness.main(BENCHMARKS, __doc__)
