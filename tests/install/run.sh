#!/usr/bin/env bash
# Installs the package as users do, each case in a fresh environment outside the checkout, and tests it there.
# From the repository root: tests/install/run.sh [CASE ...]
set -euo pipefail

CASES=(core onnx git python313 envpool tianshou rllib train lower-bounds oldest-tianshou oldest-ray oldest-torch newest-torch)
PYTHON=${PYTHON:-python3}
ROOT=$PWD
TORCH=$(grep '^torch==' constraints.txt)
PYTEST=(pytest pytest-timeout pytest-xdist psutil matplotlib hypothesis)
WORK=$(mktemp -d)
trap 'rm -rf "$WORK"' EXIT

# A copy without the source, so that only the installed package can be imported.
mkdir "$WORK/tree"
cp -r README.md CHANGELOG.md pyproject.toml docs examples benchmarks tests "$WORK/tree"
"$PYTHON" -m pip wheel -q --no-deps -w "$WORK" .
WHEEL=$(echo "$WORK"/rl_bridges-*.whl)
cd "$WORK/tree"
export PYTHONPATH=$PWD

fresh() {
    "${CASE_PYTHON:-$PYTHON}" -m venv --clear "$WORK/venv"
    pip install -q "$@"
    pip list --format freeze | grep -iE '^(gymnasium|numpy|ray|tianshou|envpool|torch|onnxruntime)==' | xargs echo "$(python -V):"
}

only() {
    python tests/install/check.py "$@"
    python -m tests.snippets README.md
    rl-bridges show Blackjack-v1 | grep -F 'Discrete(32)'
}

test_core() {
    only
    rl-bridges check CartPole-v1 >/dev/null
    pip install -q "${PYTEST[@]}"
    pytest -q tests/spaces tests/wrappers "$@"
}

trains() {
    python -m examples.local_ray rl_bridges.cli train CartPole-v1 --out "$WORK/$1" --steps 50000 | tee "$WORK/printed"
    grep -F "in $1," "$WORK/printed"
    grep -E 'greedy  [1-5][0-9]{2}' "$WORK/printed"
}

test_networks() {
    pytest -q -n 2 --dist loadfile tests/nn tests/rllib_ext/learner/test_lean.py \
        tests/tianshou_ext/test_{updates,training}.py tests/stored/test_stored.py "$@"
}

PYTHON=$(command -v "$PYTHON")
export PATH=$WORK/venv/bin:$PATH
[ $# -gt 0 ] || set -- "${CASES[@]}"
for name in "$@"; do
    echo "== $name"
    case $name in
        core)
            fresh "$WHEEL"
            test_core
            ;;
        onnx)
            fresh "$WHEEL[onnx]"
            only onnxruntime
            pip install -q "${PYTEST[@]}"
            pytest -q tests/export/test_{folder,own_spaces,replacing}.py
            ;;
        git)
            fresh "git+file://$ROOT"
            only
            ;;
        python313)
            CASE_PYTHON=${PYTHON313:-python3.13} fresh "$WHEEL"
            # One fault needs torch, and Gymnasium 1.4 has mended the other.
            test_core tests/doctor/test_faults.py -k "not generator_of_torch and not CharsetFromSet"
            ;;
        envpool)
            fresh "$WHEEL[envpool]"
            only envpool
            python -m tests.snippets docs/envpool.md
            ;;
        tianshou)
            fresh "$WHEEL[tianshou]" "$TORCH"
            only tianshou torch
            pip install -q "$WHEEL[tianshou,envpool]"
            python -m tests.snippets README.md tianshou
            ;;
        rllib)
            fresh "$WHEEL[rllib]" "$TORCH"
            only ray torch
            python -m tests.snippets README.md rllib
            ;;
        train)
            fresh "$WHEEL[train,tianshou]" "$TORCH"
            trains tianshou
            fresh "rl-bridges[train,rllib] @ git+file://localhost$ROOT" "$TORCH"
            trains rllib
            ;;
        lower-bounds)
            fresh "$WHEEL[envpool,onnx]" 'numpy==1.26.*' 'gymnasium==1.1.0' cloudpickle==2.1.0 envpool==1.2.5 \
                'onnxruntime==1.20.*' dm-tree "${PYTEST[@]}"
            pytest -q -n 2 --dist loadfile tests/spaces tests/wrappers tests/pool \
                tests/export/test_{folder,own_spaces,replacing}.py
            ;;
        oldest-torch)
            fresh "$WHEEL[all]" 'torch==2.4.*' "${PYTEST[@]}" pettingzoo
            test_networks tests/export/test_tianshou.py::test_a_torch_that_is_too_old_is_named -k "not by_torch_export"
            ;;
        newest-torch)
            fresh "$WHEEL[all]" "${PYTEST[@]}" pettingzoo
            test_networks
            pytest -q -n 2 tests/export -k "lstm or attention or role or Pendulum"
            ;;
        oldest-tianshou)
            fresh "$WHEEL[tianshou,envpool,onnx]" "$TORCH" tianshou==2.0.1 'gymnasium==1.4.*' "${PYTEST[@]}" pygame-ce dm-tree pettingzoo
            pytest -q -n 2 --dist loadfile tests/tianshou_ext tests/pool tests/nn
            ;;
        oldest-ray)
            fresh "$WHEEL[rllib,envpool,onnx]" "$TORCH" ray==2.54.0 "${PYTEST[@]}" minigrid pettingzoo
            pytest -q -n 2 --dist loadfile tests/rllib_ext
            ;;
        *)
            echo "expected one of: ${CASES[*]}" >&2
            exit 2
            ;;
    esac
done
