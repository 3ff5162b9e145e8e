#!/usr/bin/env bash
# Usage: check_install.sh PYTHON [--no-cuda]
#
# Checks the wheel of jtbe that PYTHON has installed, from outside the checkout: its contents, its
# self-check and the README's example. The CUDA module must load, which takes no GPU or driver,
# unless --no-cuda says that the wheel has none.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
python=$("$1" -c 'import sys; print(sys.executable)')
shift
scratch=$(mktemp -d)
trap 'rm -r "$scratch"' EXIT
cd "$scratch"

"$python" "$root/scripts/check_package.py" "$@"
"$python" -m jtbe
# shellcheck disable=SC2016  # The backticks are Markdown's.
sed -n '/^```python$/,/^```$/p' "$root/README.md" | grep -v '^```' > example.py
"$python" example.py
