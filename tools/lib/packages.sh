# shellcheck shell=bash disable=SC2034,SC2154 # Part of common.sh.
# The host's packages: which are needed for what, and how they are installed.

# Debian's names, by purpose. The kernel's source comes first in its list.
readonly base_packages=(cpio gcc jq libc6-dev libclang-dev)
readonly kernel_packages=(linux-source-6.12 bc bison flex gcc libc6-dev libelf-dev make xz-utils)
readonly bootstrap_packages=(apt debian-archive-keyring dpkg fakeroot mmdebstrap uidmap)
readonly rootfs_packages=("${bootstrap_packages[@]}" e2fsprogs)
readonly wasm_packages=(clang libclang-rt-dev-wasm32 wasi-libc)
readonly lab_packages=("${bootstrap_packages[@]}" cpio erofs-utils iproute2 kmod mount openssh-client xz-utils)

# How another distribution shows that it has a package: by a program, or by any of some files.
# A package that is not here has a program of its own name.
declare -rA package_signs=(
    [apt]=apt-get
    [binutils]=strip
    [busybox-static]=busybox
    [debian-archive-keyring]='/usr/share/keyrings/debian-archive-keyring.*'
    [dpkg]=dpkg-deb
    [e2fsprogs]=mke2fs
    [erofs-utils]=mkfs.erofs
    [iproute2]=ip
    [kmod]=modinfo
    [libc6-dev]='/usr/lib*/libc.a /usr/lib/x86_64-linux-gnu/libc.a'
    [libclang-dev]='/usr/lib*/libclang.so /usr/lib*/llvm*/lib*/libclang.so'
    [libclang-rt-dev-wasm32]='/usr/lib*/clang/*/lib/*/libclang_rt.builtins-wasm32.a'
    [libelf-dev]=/usr/include/libelf.h
    [linux-source-6.12]=/usr/src/linux-source-6.12.tar.xz
    [openssh-client]=ssh
    [python3-pip]=pip3
    [python3-venv]='/usr/lib*/python3*/ensurepip'
    [qemu-system-common]=qemu-storage-daemon
    [qemu-utils]=qemu-img
    [uidmap]=newuidmap
    [wabt]=wat2wasm
    [wasi-libc]='/usr/lib/wasm32-wasi*/libc.a'
    [xz-utils]=xz
)

is_debian() { grep -qsxE 'ID="?debian"?' /etc/os-release; }

has_sign_of() {
    local sign
    # Unquoted, so that the patterns expand.
    for sign in ${package_signs[$1]-$1}; do
        if [[ $sign == /* && -e $sign ]] || command -v "$sign" >/dev/null; then return; fi
    done
    return 1
}

# Prints those of the named packages that this host lacks.
missing_packages() {
    local package installed
    if is_debian; then
        installed=$(dpkg-query -W -f '${db:Status-Status} ${Package}\n' -- "$@" 2>/dev/null) || true
        for package; do grep -qxF "installed $package" <<<"$installed" || echo "$package"; done
    else
        for package; do has_sign_of "$package" || echo "$package"; done
    fi | sort -u
}

# On Debian, installs those that are missing, which is all that the set-up needs root for.
# Elsewhere it lists them, and fails.
need_packages() {
    local package missing
    mapfile -t missing < <(missing_packages "$@")
    ((${#missing[@]})) || return 0
    if ! is_debian; then
        say "install this distribution's packages for the following, which have Debian's names:"
        for package in "${missing[@]}"; do
            printf '  %-24s for %s\n' "$package" "${package_signs[$package]-$package}" >&2
        done
        die "then run this again. Or run it in a container of Debian 12 or 13"
    fi
    # Asks for sudo's password now, before a progress line can hide the prompt.
    ((EUID == 0)) || { command -v sudo >/dev/null && sudo -- true; } ||
        die "packages are missing. As root, run: apt-get install --no-install-recommends ${missing[*]}"
    step "installing ${missing[*]}" "$cache/logs/apt.log" install_packages "${missing[@]}"
}

install_packages() {
    local apt=(env DEBIAN_FRONTEND=noninteractive apt-get -o DPkg::Lock::Timeout=600)
    # One broken third-party source must not stop an install from Debian's.
    as_root "${apt[@]}" update || true
    as_root "${apt[@]}" install -y --no-install-recommends "$@" ||
        die "apt could not install: $*. Debian 12 and 13 have them all, with security updates enabled."
}
