# shellcheck shell=bash disable=SC2034 # The scripts that source this file use its variables.
# What the build and lab scripts share: folders, messages and the build cache.

set -euo pipefail
shopt -s inherit_errexit
PATH=$PATH:/usr/sbin:/sbin

checkout=$(realpath -- "$(dirname -- "${BASH_SOURCE[0]}")/../..")
cache=$(realpath -m -- "${COPPICE_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/coppice}")
home=$(realpath -m -- "${COPPICE_HOME:-${XDG_DATA_HOME:-$HOME/.local/share}/coppice}")
readonly checkout cache home
PATH=$PATH:${CARGO_HOME:-$HOME/.cargo}/bin

# shellcheck source=tools/lib/packages.sh
source "$checkout/tools/lib/packages.sh"

say() { printf 'coppice: %s\n' "$*" >&2; }

die() {
    say "$@"
    exit 1
}

# Names a product after the inputs on stdin.
digest() { sha256sum | cut -c1-16; }

# Prints a list file without its comments and blank lines.
entries() { sed -E 's/\r$//; s/^[[:space:]]*(#.*)?//; /^$/d' -- "$@"; }

# Whether this host has a KVM that we may use. Even one in software runs the probe.
has_kvm() { [[ -c /dev/kvm && -r /dev/kvm && -w /dev/kvm ]]; }

as_root() {
    if ((EUID == 0)); then
        "$@"
    elif command -v sudo >/dev/null; then
        sudo -- "$@"
    else
        die "this step needs root, and sudo is not installed: $*"
    fi
}

# step LABEL LOG CMD...: runs CMD with its output in LOG, showing progress, and LOG's tail if it fails.
step() {
    local label=$1 log=$2 start=$SECONDS ticker status
    shift 2
    mkdir -p -- "${log%/*}"
    : >"$log"
    say "$label"
    show_progress "$log" "$BASHPID" >/dev/null 9>&- &
    ticker=$!
    # Testing the subshell with `if` or `||` would turn errexit off inside it.
    set +e
    (
        set -e
        "$@"
    ) >>"$log" 2>&1 </dev/null
    status=$?
    set -e
    kill "$ticker" 2>/dev/null || true
    wait "$ticker" || true
    if [[ -t 2 ]]; then printf '\r\033[K' >&2; fi
    if ((status != 0)); then
        tail -n 25 -- "$log" >&2
        die "$label: failed. The whole log is in $log"
    fi
    say "$label: done in $((SECONDS - start)) s"
}

# Shows the last line of a log while its owner lives: in place on a terminal, else every 30 seconds.
show_progress() {
    local log=$1 owner=$2 name=${1##*/} seconds=0 line
    while sleep 1 2>/dev/null && kill -0 "$owner" 2>/dev/null; do
        seconds=$((seconds + 1))
        [[ -t 2 ]] || ((seconds % 30 == 0)) || continue
        line=$(tail -n 1 -- "$log" | tr -cd '[:print:]')
        if [[ -t 2 ]]; then
            printf '\r\033[K%5d s  %.68s' "$seconds" "$line" >&2
        else
            printf '%5d s  %s: %.90s\n' "$seconds" "${name%.log}" "$line" >&2
        fi
    done
}

# together FUNCTION...: runs them all at once, and fails if any did. Their messages pass through a
# pipe, so that each shows its progress on lines of its own.
together() {
    local name job jobs=() status=0
    for name; do
        # A shell's background jobs ignore Ctrl-C unless they say otherwise.
        (trap - INT QUIT && "$name") 2>&1 | cat >&2 &
        jobs+=($!)
    done
    for job in "${jobs[@]}"; do wait "$job" || status=$?; done
    return "$status"
}

# python_with NAME PACKAGE...: prints a cached Python that has these packages from PyPI.
python_with() {
    local venv
    venv=$cache/$1/$(digest <<<"${*:2}")
    if [[ ! -e $venv/ready ]]; then
        need_packages python3-venv
        python3 -m venv --clear "$venv"
        "$venv/bin/python" -m pip install --quiet "${@:2}" >&2
        touch -- "$venv/ready"
    fi
    printf '%s\n' "$venv/bin/python"
}

# cached NAME KEY RECIPE: prints the folder cache/NAME/KEY, making it first if it is missing.
# RECIPE runs in a scratch folder, and its argument is an empty folder for its products.
cached() (
    product=$cache/$1/$2
    if [[ ! -d $product ]]; then
        mkdir -p -- "$cache/$1"
        exec 9>"$cache/$1/.lock"
        flock -n 9 || { say "waiting for another build of $1" && flock 9; }
    fi
    if [[ ! -d $product ]]; then
        partial=$cache/$1/.partial
        # Not in the cache, whose path may have a space in it: Kbuild refuses those.
        scratch=$(mktemp -d /var/tmp/coppice.XXXXXX)
        trap 'cd / && rm -rf -- "$partial" "$scratch"' EXIT
        rm -rf -- "$partial"
        umask 022
        mkdir -- "$partial"
        cd "$scratch"
        "$3" "$partial" >&2
        find "$partial" -type f -exec chmod a-w {} + -exec sync {} +
        mv -T -- "$partial" "$product"
    fi
    printf '%s\n' "$product"
)

# Prints a folder of ours as an initramfs whose bytes depend only on its names, modes and contents.
pack_cpio() (
    cd "$1"
    find . -exec touch -h -d @0 {} +
    find . -mindepth 1 -printf '%P\0' | LC_ALL=C sort -z |
        cpio --create --null --format=newc --owner=0:0 --reproducible --quiet
)
