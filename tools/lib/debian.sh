# shellcheck shell=bash
# Bootstraps Debian trees from the host's own Debian sources. Needs common.sh.

# The release that the host runs, which is the one that images are made of.
debian_release() {
    local ID='' VERSION_CODENAME=''
    # shellcheck source=/dev/null
    source /etc/os-release
    [[ $ID == debian && -n $VERSION_CODENAME ]] ||
        die "images are built from the host's apt sources, so the host must be Debian 12 (a container will do), not '$ID'"
    printf '%s\n' "$VERSION_CODENAME"
}

# Prints the host's apt sources that Debian itself publishes, leaving out third parties'.
debian_sources() {
    # shellcheck disable=SC2016 # These are apt's placeholders.
    apt-get indextargets --format 'deb $(REPO_URI) $(RELEASE) main' \
        'Origin: Debian' 'Created-By: Packages' 'Component: main' | sort -u
}

# bootstrap TREE PACKAGE_LIST [MMDEBSTRAP_OPTION...]: makes a root-owned tree with no documentation.
bootstrap() {
    local tree=$1 list=$2 release sources proxies
    shift 2
    release=$(debian_release)
    [[ -n $(debian_sources) ]] || as_root apt-get update || true
    mapfile -t sources < <(debian_sources)
    ((${#sources[@]})) || die "none of the host's apt sources is Debian's"
    # Proxies travel in the environment, so that none is written into the tree.
    mapfile -t proxies < <(
        apt-config dump --format '%f=%v%n' Acquire | sed -nE 's/^Acquire::(https?)::Proxy=(.)/\1_proxy=\2/Ip'
        env | grep -E '^(https?|no)_proxy='
    )
    as_root env "${proxies[@]}" mmdebstrap --mode=root --variant=apt --architectures=amd64 \
        --include="$(entries "$list" | paste -sd,)" \
        --dpkgopt='path-exclude=/usr/share/doc/*' --dpkgopt='path-include=/usr/share/doc/*/copyright' \
        --dpkgopt='path-exclude=/usr/share/info/*' --dpkgopt='path-exclude=/usr/share/locale/*' \
        --dpkgopt='path-exclude=/usr/share/man/*' --dpkgopt='path-include=/usr/share/man/man[1-9]' \
        "$@" "$release" "$tree" "${sources[@]}"
    # Forget what came from the host: its name, its resolver and any password in a source's address.
    as_root truncate -s 0 "$tree"/etc/{hostname,resolv.conf,machine-id}
    as_root sed -i -E 's|://[^/@]*@|://|' "$tree/etc/apt/sources.list"
}
