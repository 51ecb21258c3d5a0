#!/bin/sh
# Usage: create-venv.sh PYTHON FOLDER
#
# Creates a virtual environment that has pip. First checks for everything the build will need, so
# that a missing piece is named before torch is downloaded rather than after.
set -eu
python=$1
venv=$2

fail() {
  printf '%s\n' "$@" >&2
  exit 1
}

"$python" -c 'import sys; sys.exit(sys.version_info < (3, 10))' ||
  fail "Rondel needs Python 3.10 or later, and '$python' is not that." \
    "Name another one: make PYTHON=python3.12 ..."

[ -f "$("$python" -c 'import sysconfig; print(sysconfig.get_path("include"))')/Python.h" ] ||
  fail "'$python' comes without its C headers (Python.h), which Rondel's core is compiled against." \
    "Install python3-dev (Debian, Ubuntu) or python3-devel (RHEL, Fedora)."

# Unquoted, because CXX may hold several words, as in "ccache g++".
printf '#include <bit>\n#include <span>\nauto x = std::bit_cast<float>(0);' |
  ${CXX:-c++} -std=c++20 -fsyntax-only -x c++ - 2>/dev/null ||
  fail "Rondel needs a C++20 compiler (GCC 11 or later), and '${CXX:-c++}' is not that." \
    "Install one, or name it: make CXX=g++-12 ..."

if "$python" -c 'import ensurepip' 2>/dev/null; then
  "$python" -m venv "$venv"
else
  # Debian and Ubuntu split ensurepip off. The system's pip can seed the environment instead.
  "$python" -m venv --without-pip "$venv"
  "$python" -m pip --python "$venv/bin/python" install --quiet pip ||
    fail "'$python' has neither ensurepip nor pip 22.3 or later, so it cannot fill $venv." \
      "Install python3-venv (Debian, Ubuntu)."
fi

# Debian 12's pip cannot yet pass several settings to a build.
"$venv/bin/python" -m pip --disable-pip-version-check install --quiet 'pip>=23.1'
