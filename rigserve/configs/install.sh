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

if [ ! -e "$release/.complete" ]; then
    PATH=$PATH:$root/uv/bin
    if ! command -v uv >/dev/null; then
        python3 -m venv "$root/uv"
        "$root/uv/bin/pip" install --quiet --constraint "$here/constraints.txt" uv
    fi
    rm -rf "$release"
    uv venv --quiet --python "$2" "$release"
    # Without bytecode, every process of a replica would compile vLLM again.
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
echo "rigserve is $release"
