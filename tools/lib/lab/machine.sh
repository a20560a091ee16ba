# shellcheck shell=bash disable=SC2154 # common.sh names the folders.
# The lab's processes on the host. These functions run in the lab's state folder and use relative
# names, so no user's path has to fit in a socket address or survive QEMU's and SSH's parsers.

# Prints the folders that the lab sees, parents first.
shares() { printf '%s\n' "$checkout" "$cache" "$home" | LC_ALL=C sort -u; }

check_shares() {
    local folder
    for folder in "$checkout" "$cache" "$home"; do
        case $folder/ in
        *$'\n'*) die "the lab cannot share a folder with a newline in its name: $folder" ;;
        // | /run/* | /proc/* | /sys/* | /dev/ | /etc/ | /tmp/ | /usr/ | /usr/bin/ | /usr/lib/ | /var/)
            die "the lab cannot share $folder, since it has its own: choose another folder" ;;
        esac
    done
}

# Writes the initramfs: the cached modules, then this start's scripts, folders and throw-away key.
write_initrd() {
    mkdir -p boot/lab
    ssh-keygen -q -t ed25519 -N '' -C '' -f key
    echo "lab $(<key.pub)" >known_hosts
    install -m 755 "$checkout/tools/lib/lab/init" boot/init
    cp key key.pub "$checkout"/tools/lib/lab/{main,call,sshd_config} boot/lab/
    shares >boot/lab/shares
    pwd >boot/lab/state
    { cat image/base.cpio && pack_cpio boot; } >initrd
    rm -r boot
}

# share FOLDER SOCKET: serves a folder over virtio-fs.
#
# 9p would not do: while a program runs, it keeps serving that program's old file under its name.
# Here every lookup goes to the host, and cached pages are dropped when a file's mtime changes.
share() {
    local options=timeout=0 namespaces=(--mount)
    # Files in the cache never change, and asking at each read would slow the guests' disks.
    # Labs take turns at building golden snapshots there, so its locks are the host's.
    [[ $1 != "$cache" ]] || options=timeout=1,flock
    ((EUID == 0)) || namespaces+=(--map-root-user)
    # virtiofsd insists on a pid file under /run, so it gets a /run of its own.
    # shellcheck disable=SC2016 # The inner shell expands these.
    exec unshare "${namespaces[@]}" sh -ec '
        mount -n -t tmpfs run /run
        mkdir /run/share
        mount -n --rbind "$1" /run/share
        exec /usr/lib/qemu/virtiofsd --socket-path="$2" --rlimit-nofile=0 \
            -o "source=/run/share,sandbox=chroot,cache=always,$3,log_level=warn"
    ' sh "$1" "$2" "$options"
}

# Runs the lab until any part of it ends, then ends the rest. Must lead its own process group.
#
# QEMU is the SSH master's proxy command: the connection runs over its stdio to a virtio serial
# port. The lab thus has no network device, and the host no listening port. Bytes on that port can
# be left waiting until more follow, so the connection is never quiet for more than a second.
# A lab that has not answered for two minutes is taken for dead.
run_machine() {
    local folder index=0 memory=6G
    # KVM never hears an emulated guest set XCR0, so the CPU has only the state that all kernels use.
    # There is one CPU: with two, QEMU 7.2 hangs or corrupts the lab's kernel every ten minutes or so.
    # shellcheck disable=SC2054 # The commas are QEMU's.
    local qemu=(
        qemu-system-x86_64 -nodefaults -no-user-config -display none -no-reboot
        -accel tcg -cpu max,pku=off -smp 1 -m "$memory"
        -object "memory-backend-memfd,id=ram,size=$memory,share=on" -machine pc,memory-backend=ram
        -kernel image/vmlinuz -initrd initrd
        -append "'console=ttyS0 quiet panic=-1 tsc=reliable mitigations=off no_timer_check'"
        -drive file=image/root.erofs,format=raw,if=virtio,readonly=on
        -serial file:console.log -device virtio-rng-pci
        -device virtio-serial-pci -chardev stdio,id=ssh,signal=off -device virtserialport,chardev=ssh,name=ssh
    )
    trap 'rm -f ready; kill 0' EXIT
    ulimit -n "$(ulimit -Hn)"
    while IFS= read -r folder; do
        share "$folder" "share$index.sock" &
        until [[ -S share$index.sock ]]; do kill -0 $! && sleep 0.05 || exit 1; done
        qemu+=(-chardev "socket,id=share$index,path=share$index.sock")
        qemu+=(-device "vhost-user-fs-pci,chardev=share$index,tag=share$index")
        index=$((index + 1))
    done < <(shares)
    SHELL=/bin/sh ssh -F none -M -N -S ssh.sock -o "ProxyCommand=${qemu[*]}" \
        -o BatchMode=yes -o IdentitiesOnly=yes -o IdentityAgent=none -i key \
        -o ServerAliveInterval=1 -o ServerAliveCountMax=120 \
        -o StrictHostKeyChecking=yes -o UserKnownHostsFile=known_hosts \
        -o KexAlgorithms=curve25519-sha256 -c aes128-ctr -m umac-64-etm@openssh.com root@lab &
    wait -n
}
