"""What the benchmarks share: workloads, reference results, timing and Markdown output."""
