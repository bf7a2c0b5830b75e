#!/bin/sh
# Installs the committed project into new environments, from a wheel and from a git URL, and runs the demo in each
# with no C compiler on PATH and an empty linker cache. Usage: fresh_install.sh PYTHON
set -eu
checkout=$(cd "$(dirname "$0")/../.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

"$1" -m pip wheel -q --no-deps -w "$work" "git+file://$checkout"
for source in "$work"/*.whl "git+file://$checkout"; do
    "$1" -m venv --clear "$work/venv"
    "$work/venv/bin/pip" install -q "$source"
    (cd "$work" && env -i PATH="$work/venv/bin" HOME="$work/venv" python "$checkout/examples/demo.py" demo)
done
