# shellcheck shell=bash disable=SC2154 # common.sh names the folders.
# Builds the lab: its kernel, its root disk, and the programs that run it on the host.
# Needs common.sh and debian.sh.

# The last release with QEMU's own virtiofsd. Its successor passes no file lock on to the host, and
# cannot both keep a file's pages and show a change to it at once.
readonly virtiofsd_release=bookworm

# Prints the folder that holds vmlinuz, base.cpio, root.erofs and host/.
lab_image() {
    local key
    key=$({
        echo "$lab_release $virtiofsd_release"
        entries "$checkout"/tools/lib/lab/{packages,modules}
        declare -f build_lab_image pack_modules add_module copy_for_host bootstrap
    } | digest)
    cached lab "$key" lab_recipe
}

lab_recipe() {
    need_packages "${lab_packages[@]}"
    step "building the lab (once; a few minutes)" "$cache/logs/lab.log" build_lab_image "$1"
}

build_lab_image() {
    # The kernel is only unpacked, never installed.
    # shellcheck disable=SC2016 # The hooks' shell expands these.
    bootstrap "$lab_release" "$checkout/tools/lib/lab/packages" --variant=essential \
        --customize-hook='rm -f "$1"/etc/ssh/ssh_host_*' --customize-hook='
            cd "$1" && export APT_CONFIG="$MMDEBSTRAP_APT_CONFIG"
            apt-get download $(apt-cache depends linux-image-cloud-amd64 | sed -n "s/.*Depends: //p")' |
        with_tree mkfs.erofs --quiet --exclude-regex='^linux-image.*deb$' "$1/root.erofs" tree

    dpkg-deb --extract tree/linux-image-*.deb kernel
    cp kernel/boot/vmlinuz-* "$1/vmlinuz"
    install -D -t base/bin tree/usr/bin/busybox
    pack_modules "$checkout/tools/lib/lab/modules" >"$1/base.cpio"

    extract "$virtiofsd_release" old-qemu qemu-system-common
    copy_for_host "$1/host" tree/usr/bin/qemu-system-x86_64 old-qemu/usr/lib/qemu/virtiofsd
    cp tree/usr/share/seabios/bios-256k.bin tree/usr/share/qemu/{kvmvapic,linuxboot_dma}.bin "$1/host/"
}

# Prints `base` as an initramfs, with the modules of a list from `kernel`.
pack_modules() {
    local module
    mkdir -p base/modules
    for module in $(entries "$1"); do add_module "$module"; done
    pack_cpio base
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

# copy_for_host FOLDER PROGRAM...: with the loader and libraries of `tree`, so that they run anywhere.
copy_for_host() {
    local folder=$1 libraries=tree/usr/lib/x86_64-linux-gnu program
    shift
    install -D -t "$folder" "$libraries/ld-linux-x86-64.so.2" "$@"
    for program; do
        "$folder/ld-linux-x86-64.so.2" --library-path "$libraries" --list "$program" |
            sed -n 's|.* => \(tree/[^ ]*\) .*|\1|p' | xargs cp -t "$folder"
    done
}
