# Print what `rigserve init` needs to know of this host. It changes nothing, and needs only a POSIX shell.
#
#   sh inspect.sh MODEL_PATH
#
# Each answer follows a line that starts with `== `, since a login script may print anything before them.
case $1 in "~"/*) model=$HOME/${1#"~/"} ;; *) model=$1 ;; esac
# `ray up` has a login shell, which adds this folder.
PATH=$PATH:$HOME/.local/bin
has() { command -v "$1" >/dev/null 2>&1; }
smi() {
    timeout -k 1 45 nvidia-smi "$@" 2>&1 && return
    [ $? -lt 124 ] || echo "no answer in 45 s; persistence mode makes it quicker"
    false
}
disk() {
    folder=$1
    while [ ! -d "$folder" ]; do folder=$(dirname -- "$folder"); done
    echo "$(stat -L -c %d -- "$folder") $(stat -f -c '%a %S' -- "$folder") $([ -w "$folder" ] && echo 1 || echo 0)"
}

printf '\n== name\n'; uname -n
echo "== connection"; echo "${SSH_CONNECTION:-}"
echo "== programs"; for program in gcc rsync uv nvidia-smi; do has "$program" && echo "$program"; done
[ -x "$HOME/.rigserve/uv/bin/uv" ] && echo uv
has python3 && python3 -B -c 'import ensurepip, venv' 2>/dev/null && echo venv
echo "== no headers"
headers='import os, sys, sysconfig; sys.exit(not os.path.exists(sysconfig.get_path("include") + "/Python.h"))'
for version in ${SSH_CONNECTION:+3.11 3.12 3.13}; do
    set -- "$HOME"/.local/share/uv/python/cpython-$version*  # uv prefers a Python of its own, which has them.
    [ ! -e "$1" ] && "python$version" -B -c '' 2>/dev/null && ! "python$version" -B -c "$headers" && echo $version
done
echo "== home disk"; disk "$HOME"
echo "== model disk"; disk "$model"
echo "== model bytes"; [ -d "$model" ] && du -skL -- "$model" 2>/dev/null | cut -f1
echo "== model files"; [ -d "$model" ] && ls -- "$model" | grep -vx lost+found | head -n 1
echo "== model source"; grep -sm 1 '"source"' -- "$model/rigserve-manifest.json"
echo "== state"; for file in current keys.yaml; do [ -e "$HOME/.rigserve/$file" ] && echo "$file"; done
[ -n "${HF_TOKEN:-}" ] || [ -s "${HF_HOME:-$HOME/.cache/huggingface}/token" ] && echo token
echo "== nvidia devices"; cat /sys/bus/pci/devices/*/vendor 2>/dev/null | grep -c 0x10de
echo "== cards"
fields=name,pci.device_id,uuid,memory.total,memory.reserved,pcie.link.gen.max,pcie.link.width.current
if has nvidia-smi && smi --query-gpu=$fields,power.limit,compute_cap,driver_version --format=csv,noheader,nounits; then
    echo "== topology"; smi topo -m
    echo "== peers"; smi topo -p2p r
fi
echo "== end"
