# shellcheck shell=bash disable=SC2154 # packages.sh has the lists.
# Makes trees of Debian's packages, of any release, without root. Needs common.sh.

# The lab is the same on every host.
readonly lab_release=trixie

# The release that guests are made of: the host's own, if that is Debian.
guest_release() {
    local ID='' VERSION_CODENAME=''
    # shellcheck source=/dev/null
    source /etc/os-release
    [[ $ID == debian ]] || VERSION_CODENAME=''
    printf '%s\n' "${VERSION_CODENAME:-$lab_release}"
}

# Prints the host's mirror of the archive of Debian's that has this label, if it knows one.
mirror() {
    # shellcheck disable=SC2016 # This is apt's placeholder.
    apt-get indextargets --format '$(REPO_URI)' 'Origin: Debian' "Label: $1" | sed -n 1p
}

# from_debian RELEASE TARGET OPTION...: runs mmdebstrap with the host's mirrors and proxies, if any.
from_debian() {
    local release=$1 target=$2 main security sources=() proxies
    shift 2
    main=$(mirror Debian)
    security=$(mirror Debian-Security)
    if [[ -n $main ]]; then
        sources=("deb $main $release main" ${security:+"deb $security $release-security main"})
    fi
    # Proxies travel in the environment, so that none is written into the tree.
    mapfile -t proxies < <(
        apt-config dump --format '%f=%v%n' Acquire | sed -nE 's/^Acquire::(https?)::Proxy=(.)/\1_proxy=\2/Ip'
    )
    env "${proxies[@]}" TMPDIR=/var/tmp mmdebstrap --architectures=amd64 "$@" \
        "$release" "$target" "${sources[@]}" </dev/null
}

# bootstrap RELEASE PACKAGE_LIST [MMDEBSTRAP_OPTION...]: prints a tar archive of a system that has
# these packages and no documentation. For anyone but root, mmdebstrap works in a user namespace.
bootstrap() {
    local release=$1 list=$2 mode=root
    shift 2
    ((EUID == 0)) || mode=unshare
    # The hooks forget what came from the host: its name, its resolver, any password for a mirror.
    # shellcheck disable=SC2016 # The hooks' shell expands these.
    from_debian "$release" - --mode="$mode" --format=tar --variant=apt \
        --include="$(entries "$list" | paste -sd,)" --dpkgopt=force-unsafe-io \
        --dpkgopt='path-exclude=/usr/share/doc/*' --dpkgopt='path-include=/usr/share/doc/*/copyright' \
        --dpkgopt='path-exclude=/usr/share/info/*' --dpkgopt='path-exclude=/usr/share/locale/*' \
        --dpkgopt='path-exclude=/usr/share/man/*' --dpkgopt='path-include=/usr/share/man/man[1-9]' \
        --customize-hook='cd "$1" && truncate -s 0 etc/hostname etc/resolv.conf etc/machine-id' \
        --customize-hook='sed -i -E "s|://[^/@]*@|://|" "$1/etc/apt/sources.list"' \
        --customize-hook='sed -i /force-unsafe-io/d "$1/etc/dpkg/dpkg.cfg.d/99mmdebstrap"' \
        "$@"
}

# pack_container_image LAYER ARCHIVE: writes an image of one layer, in the form that `docker save`
# does. LAYER is a tar archive in the current folder.
pack_container_image() {
    jq -n --arg layer "sha256:$(sha256sum <"$1" | cut -d' ' -f1)" \
        '{os: "linux", architecture: "amd64", rootfs: {type: "layers", diff_ids: [$layer]}}' >config.json
    jq -n --arg layer "$1" '[{Config: "config.json", Layers: [$layer]}]' >manifest.json
    tar -cf "$2" manifest.json config.json "$1"
}

# with_tree CMD...: unpacks the archive on stdin as `tree`, for a command that sees its true owners.
with_tree() {
    mkdir tree
    fakeroot -- sh -ec 'tar -x --numeric-owner -C tree && exec "$@"' sh "$@"
}

# extract RELEASE FOLDER PACKAGE...: unpacks these packages alone, and installs nothing. A package
# may be one of apt's patterns.
extract() {
    local release=$1 folder=$2 package
    shift 2
    mkdir -p -- "$folder/debs"
    # shellcheck disable=SC2016 # The hook's shell expands these.
    DEBS=$PWD/$folder/debs PACKAGES=$* from_debian "$release" /dev/null \
        --mode=chrootless --skip=check/chrootless --variant=extract \
        --extract-hook='cd "$DEBS" && set -f && APT_CONFIG=$MMDEBSTRAP_APT_CONFIG apt-get download $PACKAGES'
    for package in "$folder"/debs/*.deb; do dpkg-deb --extract "$package" "$folder"; done
}
