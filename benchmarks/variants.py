"""Benchmarks variants of jtbe's step against each other, and prints Markdown tables.

rows        one batch shape on tables of 100,000 to 10,000,000 rows
vbe         variable batch sizes against a fixed one, with the same bags and ids
optimizers  each optimizer's time per byte of weights and slots, on the uniform workload
dtypes      each training dtype's lookup and step, on the uniform workload
outputs     16-bit outputs and cotangents against float32, on one device and on two
long_bag    one bag with nearly all the ids against even bags, on one device and on two
"""

from against_itself import harness, inputs, tables

BENCHMARKS = {
    "rows": tables.benchmark_rows,
    "vbe": inputs.benchmark_vbe,
    "optimizers": tables.benchmark_optimizers,
    "dtypes": tables.benchmark_dtypes,
    "outputs": tables.benchmark_outputs,
    "long_bag": inputs.benchmark_long_bag,
}

if __name__ == "__main__":
    harness.main(BENCHMARKS, __doc__)
