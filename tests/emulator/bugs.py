"""Bugs to plant in the CUDA sources, to show that the emulator catches each kind."""

from collections.abc import Callable
from typing import NamedTuple

import emulator
from support import scenarios
from support.cases import Case


def random_step(backend):
    """Checks a small step with pooling, weights and padding against the reference."""
    tables = {"a": (40, 3, "rowwise"), "b": (40, 8, "rowwise")}
    case = Case(0, tables, {"a": ("a", "mean"), "b": ("b", "sum")}, backend)
    case.check_batch(["a", "b"], 300, 8, weighted=True, odd=0.3)


class Bug(NamedTuple):
    """An edit to a file of ffi/, and how it shows.

    Attributes:
      file: the file's path in ffi/.
      old: text that occurs once in it.
      new: what that becomes. `BUG` there is true only while this bug is switched on.
      report: a pattern that the error must match.
      trigger: takes a backend's name, and runs something that reaches the bug.
    """

    file: str
    old: str
    new: str
    report: str
    trigger: Callable[[str], None] = random_step


BUGS = {
    "a row past the end": Bug(
        "common/span.h",
        "(id) < static_cast<uint32_t>(rows);",
        "(id) < static_cast<uint32_t>(rows) + BUG;",
        "outside every buffer in lookup",
    ),
    "a missing barrier": Bug(
        "cuda/scan.cuh",
        "warp_totals[warp] = item;\n    __syncthreads();",
        "warp_totals[warp] = item;\n    if (!BUG) __syncthreads();",
        "(a race on|a read of unwritten) shared warp_totals in (prepare|tiling)",
    ),
    "a return before a barrier": Bug(
        "cuda/chunks.cuh",
        "JTBE_SHARED(Term, terms,",
        "if (BUG && threadIdx.x == 127) return;\n  JTBE_SHARED(Term, terms,",
        "returned before a barrier in chunks",
    ),
    "a full mask in divergent groups": Bug(
        "cuda/device.cuh",
        "__shfl_xor_sync(mask,",
        "__shfl_xor_sync(BUG ? ~0u : mask,",
        "names a lane that never comes",
    ),
    "an unshifted mask": Bug(
        "cuda/device.cuh",
        "(threadIdx.x % kWarp - lane)",
        "(BUG ? 0 : threadIdx.x % kWarp - lane)",
        "leaves out its own lane",
    ),
    "a misaligned vector": Bug(
        "cuda/data.cuh",
        "return (low_bits &",
        "return BUG || (low_bits &",
        "a misaligned access of 16 bytes",
    ),
    "a block over the limit": Bug(
        "cuda/prepare.cu",
        '"prepare", grid, kThreads,',
        '"prepare", grid, BUG ? 2048 : kThreads,',
        "a block over the limit",
    ),
    "a grid over the limit": Bug(
        "cuda/prepare.cu",
        "static_cast<unsigned>(rows)",
        "static_cast<unsigned>(rows + BUG * 65535)",
        "a grid over the limit",
    ),
    "an empty grid": Bug(
        "cuda/lookup.cu",
        '"lookup", Blocks(',
        '"lookup", BUG ? 0 : Blocks(',
        "an empty grid",
    ),
    "a plain sum for an atomic": Bug(
        "cuda/bags.cuh",
        "atomicAdd(&work.lengths[first], change);",
        "BUG ? work.lengths[first] += change : atomicAdd(&work.lengths[first], change);",
        "a race on workspace in expand",
    ),
    "a write to an input": Bug(
        "cuda/expand.cu",
        "work.order[entry] = entry;",
        "work.order[entry] = entry; if (BUG) const_cast<int32_t*>(span.ids)[p] = 0;",
        "a write to input",
    ),
    "an unwritten output": Bug(
        "cuda/lookup.cu",
        "WriteBag(span, slice.bag, column, pooled);",
        "if (!BUG || slice.bag > 0) WriteBag(span, slice.bag, column, pooled);",
        "part of result 2 was left unwritten",
    ),
    "a shared array overrun": Bug(
        "cuda/chunks.cuh",
        "terms[i + i / chunks.tiling.chunk]",
        "terms[i + i / chunks.tiling.chunk + BUG * 640]",
        "outside every buffer in chunks",
    ),
    "reliance on lockstep": Bug(
        "cuda/rule_row.cuh",
        "return BitCast<T>(group_.FromFirst(",
        "if (BUG) return BitCast<T>(*Scalar(i));\n    return BitCast<T>(group_.FromFirst(",
        "a race on aliased operand",
    ),
    "too few bits in the sort": Bug(
        "cuda/handlers.cc",
        "BitWidth(largest_key)",
        "BitWidth(largest_key) - BUG",
        "outside every buffer|a race|unwritten workspace|Not equal",
    ),
    "scratch that is not zeroed": Bug(
        "cuda/prepare.cu",
        "work.lengths[i] = 0;",
        "if (!BUG) work.lengths[i] = 0;",
        "a read of unwritten workspace in expand",
    ),
    "the host reading device memory": Bug(
        "cuda/handlers.cc",
        "WordsToUpload(), call_.id_batches);",
        "WordsToUpload(), call_.id_batches); if (BUG && work_.status->malformed) return;",
        "the host touched workspace",
    ),
    "no barrier between a block's tiles": Bug(
        "cuda/chunks.cuh",
        "__syncthreads();  // The last tile must",
        "if (!BUG) __syncthreads();  // The last tile must",
        "a race on shared terms in chunks",
        lambda backend: scenarios.large_skewed_batch(backend, 4, 0.6),
    ),
    "no barrier between a block's tables": Bug(
        "cuda/chunks.cuh",
        "__syncthreads();  // The last table's",
        "if (!BUG) __syncthreads();  // The last table's",
        "a race on shared context",
    ),
    "a collapse that looks one chunk too far": Bug(
        "cuda/chunks.cuh",
        "chunks.FirstRow(first + stretch - 1)",
        "chunks.FirstRow(first + stretch - 1 + BUG)",
        "-256.0 != -300",
        scenarios.row_that_ends_with_a_stretch_of_chunks,
    ),
    "a later upload over the first": Bug(
        "cuda/prepare.cu",
        "(some, target + i)",
        "(some, target + (BUG ? 0 : i))",
        "unwritten|outside every buffer",
        scenarios.dict_of_many_features,
    ),
    "padding that sorts among the next table's rows": Bug(
        "cuda/expand.cu",
        "work.keys[entry] = table.first_key + (span.Holds(id) ? id : span.rows);",
        "work.keys[entry] = table.first_key + (span.Holds(id) ? id : span.rows + BUG);",
        r"\[\[-4",
        scenarios.padding_next_to_the_following_table,
    ),
    "no fence before an arrival": Bug(
        "cuda/partials.cuh",
        "__threadfence();  // Publishes",
        "if (!BUG) __threadfence();  // Publishes",
        "a race on workspace in lookup",
    ),
    "no fence after the last arrival": Bug(
        "cuda/partials.cuh",
        "__threadfence();  // Keeps",
        "if (!BUG) __threadfence();  // Keeps",
        "a race on workspace in lookup",
    ),
    "a kernel that is loaded late": Bug(
        "cuda/count.cu",
        'Launch<CountKernel>("count",',
        'if (BUG) LaunchKernel("late", +[] {}, 1, 1, stream);\n  Launch<CountKernel>("count",',
        "late was not loaded beforehand",
    ),
}


def load_planted():
    """Registers the backend "planted", which has every bug. `plant(index)` switches one on."""
    edits = tuple(
        emulator.Edit(bug.file, bug.old, bug.new.replace("BUG", f"emulator::Planted({index})"))
        for index, bug in enumerate(BUGS.values())
    )
    # The triggers' tables are float32, so the bugs in the update's headers need only that update.
    return emulator.load("planted", edits, also_recompiled=("cuda/update.cu",))
