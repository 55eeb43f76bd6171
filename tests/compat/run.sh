#!/usr/bin/env bash
# Tests the repairs on the real packages, which cannot share one environment.
# From the repository root: tests/compat/run.sh [robosuite] [maniskill] [imitation]
set -euo pipefail

PYTHON=${PYTHON:-$(command -v python3.11 || command -v python3)}
LAVAPIPE=mesa-lavapipe=26.2.3
# pip is told not to compile everything, so the many child processes need what the first one compiles.
unset PYTHONDONTWRITEBYTECODE
names=("$@")
[ $# -gt 0 ] || names=(robosuite imitation maniskill)

fail() {
    echo "tests/compat/run.sh: $*" >&2
    exit 1
}

system_packages() {
    case $1 in
        robosuite) echo libegl1 libosmesa6 libgl1 libgl1-mesa-dri libglib2.0-0 ;;
        maniskill) echo libvulkan1 libgl1 libglib2.0-0 ;;
    esac
}

install_system_packages() {
    local wanted missing=() as_root=()
    wanted=$(for name in "${names[@]}"; do system_packages "$name"; done | tr ' ' '\n' | sort -u | xargs)
    [ -n "$wanted" ] || return 0
    if ! command -v dpkg-query >/dev/null; then
        echo "Not a Debian system. The tests need what these Debian packages provide: $wanted" >&2
        return 0
    fi
    for package in $wanted; do
        # Newer releases add t64 to some names.
        [[ $(dpkg-query -W -f '${Status}' "$package" "${package}t64" 2>/dev/null) == *"ok installed"* ]] ||
            missing+=("$package")
    done
    [ ${#missing[@]} -gt 0 ] || return 0
    [ "$(id -u)" = 0 ] || as_root=(sudo -n)
    { "${as_root[@]}" apt-get update -qq &&
        "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends \
            "${missing[@]}" >/dev/null; } ||
        fail "system libraries are missing. Install them with: sudo apt-get install ${missing[*]}"
}

build_venv() {
    local venv=.venv-$1 requirements=tests/compat/requirements-$1.txt
    cmp -s "$requirements" "$venv/requirements.txt" && return 0
    "$PYTHON" -m venv --clear "$venv"
    "$venv/bin/pip" install --no-compile -r "$requirements" >"$venv/install.log" 2>&1 ||
        { tail -n 30 "$venv/install.log"; fail "could not install $requirements"; }
    cp "$requirements" "$venv/requirements.txt"
}

# ManiSkill renders with Vulkan, and Debian 12's software driver is too old for it.
find_vulkan_driver() {
    [ -z "${VK_ICD_FILENAMES:-}" ] || return 0
    local prefix=$PWD/.venv-maniskill/lavapipe
    if [ ! -d "$prefix/share/vulkan/icd.d" ]; then
        command -v micromamba >/dev/null ||
            fail "a Vulkan driver is missing. Install micromamba, or name a driver in VK_ICD_FILENAMES."
        micromamba create -y -q -p "$prefix" -c conda-forge "$LAVAPIPE"
    fi
    VK_ICD_FILENAMES=$(echo "$prefix"/share/vulkan/icd.d/lvp_icd.*.json)
    export VK_ICD_FILENAMES
}

test_one() {
    local tests=("tests/compat/test_$1.py")
    build_venv "$1"
    case $1 in
        maniskill) find_vulkan_driver ;;
        # This one has Gymnasium 0.29.1, the oldest that the core supports.
        imitation) tests+=(tests/spaces tests/wrappers tests/doctor/test_sb3.py) ;;
    esac
    PYTHONPATH=$PWD ".venv-$1/bin/python" -m pytest -q -p no:cacheprovider -o addopts=--strict-markers \
        --timeout 900 --disable-warnings --tb=short "${tests[@]}"
}

run_in_turn() {
    local status=0
    for name in "$@"; do
        # In the background, since `set -e` is off inside a command whose status is tested.
        test_one "$name" 2>&1 | sed -u "s/^/$name: /" &
        wait $! || status=1
    done
    return $status
}

for name in "${names[@]}"; do
    [ -f "tests/compat/requirements-$name.txt" ] || fail "expected robosuite, maniskill or imitation, found $name"
done
"$PYTHON" -c 'import sys; sys.exit(sys.version_info[:2] != (3, 11))' ||
    fail "the pinned packages need Python 3.11. Name it in PYTHON."
install_system_packages

# robosuite takes as long as the other two together.
run_in_turn "${names[0]}" &
first=$!
run_in_turn "${names[@]:1}" &
rest=$!
status=0
wait $first || status=1
wait $rest || status=1
exit $status
