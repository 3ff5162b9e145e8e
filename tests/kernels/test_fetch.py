"""No result shows a prefetch that the compiler dropped, so this reads the assembly."""

import re
import subprocess

from piped.build import FFI

ONLY_FETCHES = """
#include "cpu/kernels.h"
__attribute__((noinline)) static void OnlyFetch(const char* row) { jtbe::cpu::Fetch(row); }
void Call(const char* row) { OnlyFetch(row); }
"""


def test_a_function_that_only_fetches_is_kept():
    command = ["c++", "-std=c++20", "-O3", f"-I{FFI}", "-S", "-o-", "-xc++", "-"]
    assembly = subprocess.check_output(command, input=ONLY_FETCHES, text=True)
    assert re.search(r"^\s+(prefetch|prfm)", assembly, re.MULTILINE)
