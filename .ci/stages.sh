# shellcheck shell=bash
# What .ci/run checks. Each stage keeps one core busy. The longest come first, so that both cores end together.
# shellcheck disable=SC2034
stages=(training models operations numerical compilers remainder peers browser accept oldest_plugin compose)
installs=(programs base other compilers oldest_plugin peers llama compose)

# shellcheck source=launch/environment.sh
source launch/environment.sh
unset SSMJAX_VENV

# python_of VERSION...: the first of these that this machine has.
python_of() {
  local version python
  for version; do
    for python in "python$version" "${PYENV_ROOT:-$HOME/.pyenv}/versions/$version".*/bin/python; do
      "$python" -c 'import sys; print(sys.executable)' 2>/dev/null && return
    done
  done
  echo "error: this needs one of these versions of Python: $*. Put it on PATH, or install it with pyenv." >&2
  return 1
}

# environment FOLDER oldest|newest: Python 3.11 gets the oldest JAX that ssmjax supports, and later ones the newest.
environment() {
  local python
  [[ ! -x $1/bin/pip ]] || return 0
  if [[ $2 == oldest ]]; then python=$(python_of 3.11); else python=$(python_of 3.14 3.13 3.12); fi
  "$python" -m venv "$1"
}

# add FOLDER ARGUMENTS...: uv downloads in parallel, and the environments share its files.
add() {
  needs uv
  .venv-uv/bin/uv pip install --python "$1" "${@:2}"
}

install_uv() {
  environment .venv-uv oldest
  .venv-uv/bin/pip install --constraint constraints.txt uv
}

install_programs() {
  local missing=()
  command -v erl || missing+=(erlang-base) # the tests that ask a real Erlang would skip
  command -v chromium || missing+=(chromium)
  command -v shellcheck || missing+=(shellcheck)
  if ((${#missing[@]})); then
    apt-get update -qq
    apt-get install -y -qq --no-install-recommends "${missing[@]}"
  fi
}

install_base() {
  environment .venv oldest
  add .venv --constraint constraints.txt --editable '.[test,browser,lint]' 'jax<0.11'
  use_environment test # or each launch/test.sh would install, while another runs
}

install_other() {
  environment .venv-other newest
  add .venv-other --constraint <(pins_without_jax) --upgrade-package jax --upgrade-package jaxlib \
    --editable '.[test]' 'jax>=0.12.2'
}

install_compilers() {
  environment .venv-compilers newest
  add .venv-compilers --constraint constraints.txt --editable '.[test,cuda]'
}

install_oldest_plugin() {
  environment .venv-oldest-plugin oldest
  add .venv-oldest-plugin --constraint <(grep -v '^triton==' constraints.txt) --editable '.[accept]' \
    'jax-cuda12-plugin==0.10.2' 'triton==3.6.*'
}

# An environment of their own, so that every other test shows that ssmjax works without PyTorch.
install_peers() {
  environment .venv-peers oldest
  .venv-peers/bin/pip install --no-compile --constraint constraints.txt torch # pip may be set up to find a CPU build
  add .venv-peers --constraint constraints.txt --editable '.[test,peers]'
}

# from_conda_forge FOLDER PROGRAM PACKAGE: one at a time, since they write to one cache.
from_conda_forge() {
  [[ -x $1/bin/$2 ]] || flock .ci micromamba create -qy -p "$root/$1" -c conda-forge "$3"
}

install_llama() { from_conda_forge .venv-llama llama-debug 'llama.cpp=9222=cpu*'; }
install_compose() { from_conda_forge .venv-compose docker-compose docker-compose; }

report=(-ra --durations 10)

# tests_in FOLDER ARGUMENTS...: pytest, in that environment.
tests_in() {
  PATH=$root/$1/bin:$PATH python -m pytest "${report[@]}" "${@:2}"
}

# The quick and the slow tests in one call, so that they share fixtures and what has been traced.
quick_and_slow() {
  needs programs
  needs base
  launch/test.sh "${report[@]}" --numprocesses 0 -m 'slow or not slow' "$@"
}

stage_lint() {
  needs base
  PATH=$root/.venv/bin:$PATH
  ruff check .
  ruff format --check .
  lint-imports
  # Slow checks would ask a registry about the base image.
  tally lint --slow-checks off --fail-level warning --ignore hadolint/DL3057 \
    --ignore tally/newline-between-instructions --ignore tally/newline-per-chained-call docker/*.Dockerfile
  mypy
  needs programs
  shellcheck .ci/run .ci/*.sh docker/*.sh launch/*.sh
}

training=(tests/training)
models=(tests/models tests/inference)
operations=(tests/ops tests/hardware)
stage_training() { quick_and_slow "${training[@]}"; }
stage_models() { quick_and_slow "${models[@]}"; }
stage_operations() { quick_and_slow "${operations[@]}"; }
stage_remainder() {
  local taken=("${training[@]}" "${models[@]}" "${operations[@]}")
  quick_and_slow "${taken[@]/#/--ignore=}"
}

# On the newest JAX, and optimised as users compile.
stage_numerical() {
  needs other
  JAX_DISABLE_MOST_OPTIMIZATIONS=0 tests_in .venv-other -m numerical
  JAX_DISABLE_MOST_OPTIMIZATIONS=1 tests_in .venv-other -m slow tests/ops/test_training_through_kernels.py
}

# XLA's compiler for NVIDIA cards, and Triton's. Neither needs a card, but XLA's needs the newest plugin.
stage_compilers() {
  needs compilers
  tests_in .venv-compilers -m gpu_compiler tests/gpu_compiler
}

# A kernel's launch rests on private names of jaxlib, and its interpreting on Triton's. Both are the oldest here.
stage_oldest_plugin() {
  needs oldest_plugin
  tests_in .venv-oldest-plugin -m gpu_compiler tests/gpu_compiler/test_launch.py
  JAX_PLATFORMS=cpu tests_in .venv-oldest-plugin tests/ops/test_matrix_recurrence.py -m thorough \
    -k 'hard_inputs and kernel'
}

# Real PyTorch, transformers and llama.cpp check the exports.
stage_peers() {
  needs peers
  needs llama
  PATH=$PATH:$root/.venv-llama/bin tests_in .venv-peers -m peers
}

stage_browser() {
  needs programs
  needs base
  tests_in .venv -m browser tests/web
}

# What the owner of a card runs, at tiny sizes. The time limit is only there to end a hang.
stage_accept() {
  needs base
  PYTHON=$root/.venv/bin/python launch/accept.sh --device cpu --short --minutes 20
}

# `config` needs no engine, so it is pointed away from any.
stage_compose() {
  needs compose
  DOCKER_HOST=unix://$root/.venv-compose/no-engine SSMJAX_UID=1000 SSMJAX_GID=1000 SSMJAX_FOLDER=$root \
    .venv-compose/bin/docker-compose --file docker/compose.yaml config --quiet
}
