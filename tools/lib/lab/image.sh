# shellcheck shell=bash disable=SC2154 # common.sh names the folders.
# Builds the lab's kernel, its modules and its root disk. Needs common.sh and debian.sh.

# Prints the folder that holds vmlinuz, base.cpio and root.erofs.
lab_image() {
    local key
    key=$({
        debian_release
        entries "$checkout"/tools/lib/lab/{packages,modules}
        declare -f build_lab_image add_module bootstrap
    } | digest)
    cached lab "$key" lab_recipe
}

lab_recipe() {
    obtain_root
    step "building the lab's image (once; a minute or two)" "$cache/logs/lab.log" build_lab_image "$1"
}

build_lab_image() {
    local module
    # Debian's kernel is only unpacked, never installed, here or on the host.
    # shellcheck disable=SC2016 # The hook's shell expands these.
    bootstrap tree "$checkout/tools/lib/lab/packages" --customize-hook='
        export APT_CONFIG="$MMDEBSTRAP_APT_CONFIG"
        apt-get download $(apt-cache depends linux-image-6.12-amd64 | sed -n "s/.*Depends: //p")'
    dpkg-deb -x linux-image-*.deb kernel
    cp kernel/boot/vmlinuz-* "$1/vmlinuz"

    mkdir -p base/bin base/modules
    cp /bin/busybox base/bin/
    for module in $(entries "$checkout/tools/lib/lab/modules"); do add_module "$module"; done
    pack_cpio base >"$1/base.cpio"

    as_root rm -f tree/etc/ssh/ssh_host_*
    : >"$1/root.erofs"
    as_root mkfs.erofs --quiet "$1/root.erofs" tree
}

# Unpacks a module and those it needs into base/modules, listing them in the order to load them.
add_module() {
    local name=${1//-/_} file dependency
    file=$(find kernel -name "${name//_/[-_]}.ko.xz")
    # A module with no file is built in.
    [[ -n $file && ! -e base/modules/$name.ko ]] || return 0
    for dependency in $(modinfo -F depends "$file" | tr , ' '); do add_module "$dependency"; done
    xz -dc "$file" >"base/modules/$name.ko"
    echo "$name" >>base/modules/order
}
