#!/bin/sh
# Install the wheel beside this script as a release of its own, and make it the current one.
#
#   install.sh WHEEL PYTHON_VERSION
#
# Earlier releases stay, so going back installs nothing. Compile caches live in the home folder, outside all of them.
set -eu
here=$(cd "$(dirname "$0")" && pwd)
root=$HOME/.rigserve
wheel=$here/$1
digest=$( (cat "$wheel" "$here/constraints.txt"; echo "$2") | sha256sum | cut -c1-8)
release=$root/releases/$(echo "$1" | cut -d- -f2)-$digest

# `rigserve status --watch` reads this file. It holds the step in hand, or the end of a failed step's output.
status=$root/install.status
step() {
    echo "installing: $1" >"$status"
    shift
    "$@" >"$root/install.log" 2>&1 && return
    cat "$root/install.log" >&2
    echo "the install failed: $(tail -n 4 "$root/install.log")" >"$status"
    exit 1
}
mkdir -p "$root"

if [ ! -e "$release/.complete" ]; then
    PATH=$PATH:$HOME/.local/bin:$root/uv/bin
    if ! command -v uv >/dev/null; then
        step uv python3 -m venv "$root/uv"
        step uv "$root/uv/bin/pip" install --quiet --constraint "$here/constraints.txt" uv
    fi
    rm -rf "$release"
    step Python uv venv --quiet --python "$2" "$release"
    # Without bytecode, every process of a replica would compile vLLM again.
    step "vLLM and Ray, about 11 GB" \
        uv pip install --quiet --compile-bytecode --python "$release" --constraint "$here/constraints.txt" "${wheel}[serve]"
    touch "$release/.complete"
fi

current=$(readlink "$root/current" || true)
if [ "$current" != "$release" ]; then
    [ -z "$current" ] || ln -sfn "$current" "$root/previous"
    ln -sfn "$release" "$root/current"
fi

# `ray down` and `ray exec` look for `ray` on the PATH.
line='export PATH="$HOME/.rigserve/current/bin:$PATH"'
grep -qsxF "$line" "$HOME/.bashrc" || printf '\n%s\n' "$line" >>"$HOME/.bashrc"
# These are the hashes of the keys from `rigserve init`. A host's own keys are never replaced.
if [ -e "$here/keys.yaml" ] && [ ! -e "$root/keys.yaml" ]; then
    (umask 077; cat "$here/keys.yaml" >"$root/keys.yaml")
fi
echo installed >"$status"
echo "rigserve is $release"
