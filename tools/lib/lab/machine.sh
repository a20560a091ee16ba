# shellcheck shell=bash disable=SC2154 # common.sh names the folders.
# The lab's processes on the host. These functions run in the lab's state folder and use relative
# names, so no user's path has to fit in a socket address or survive QEMU's and SSH's parsers.

# The lab's image brings its own programs for the host, with their libraries.
readonly bundled=(image/host/ld-linux-x86-64.so.2 --library-path image/host)

# Prints the folders that the lab sees, parents first.
shares() {
    local folders=("$checkout" "$cache" "$home")
    # The home of a gateway's tenant links to the gateway's images.
    if [[ -L $home/images && -d $home/images ]]; then folders+=("$(realpath -- "$home/images")"); fi
    printf '%s\n' "${folders[@]}" | LC_ALL=C sort -u
}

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
    cp key key.pub "$checkout"/tools/lib/lab/{main,call,network,sshd_config} boot/lab/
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
    # virtiofsd drops its groups, which a namespace allows only if it maps subordinate ids too.
    ((EUID == 0)) || namespaces+=(--map-root-user --map-auto)
    # virtiofsd insists on a pid file under /run, so it gets a /run of its own.
    # shellcheck disable=SC2016 # The inner shell expands these.
    exec unshare "${namespaces[@]}" sh -ec '
        mount -n -t tmpfs run /run
        mkdir /run/share
        mount -n --rbind "$1" /run/share
        shift
        exec "$@"
    ' sh "$1" "${bundled[@]}" image/host/virtiofsd --socket-path="$2" --rlimit-nofile=0 \
        -o "source=/run/share,sandbox=chroot,cache=always,$options,log_level=warn"
}

own_addresses() { ip -4 -oneline address | sed -nE '/ inet 127\./d; s/.* inet ([0-9.]+).*/\1/p'; }

# Tells the lab this host's names and addresses, if they have changed.
mirror_network() {
    local now
    now=$(own_addresses && { cksum /etc/{hosts,resolv.conf} 2>&1 || true; })
    [[ ! -e mirrored || $(<mirrored) != "$now" ]] || return 0
    tar -c --dereference --ignore-failed-read -C /etc hosts resolv.conf 2>/dev/null |
        "${ssh[@]}" lab "bash /run/lab/network $(own_addresses | xargs)" &&
        printf '%s\n' "$now" >mirrored
}

# Runs the lab until any part of it ends, then ends the rest. Must lead its own process group.
#
# QEMU is the SSH master's proxy command: the connection runs over its stdio to a virtio serial
# port. The host thus has no listening port. Bytes on that port can be left waiting until more
# follow, so the connection is never quiet for more than a second.
# A lab that has not answered for two minutes is taken for dead.
run_machine() {
    local folder index=0 memory=6G
    local arguments=(console=ttyS0 quiet panic=-1 tsc=reliable no_timer_check)
    # The lab guards nothing, and each of these defences costs emulated instructions.
    arguments+=(mitigations=off hardened_usercopy=off randomize_kstack_offset=off lsm=landlock no5lvl)
    # virtiofsd fills pages behind QEMU's back. Only the zeroing of a page before that makes QEMU
    # forget the code that it held last.
    arguments+=(init_on_alloc=1)
    # KVM never hears an emulated guest set XCR0, so the CPU has only the state that all kernels use.
    # QEMU moves strings a byte at a time, so the CPU does not claim that to be fast.
    # The family decides some of what KVM offers, and stored sandboxes need all of that.
    local cpu=max,pku=off,erms=off,fsrm=off,family=15,model=107,stepping=1
    # Only CPUs 1 and 2 run commands: see `main`.
    # QEMU's gateway is the host's loopback, so its network lies in a range that every policy closes.
    # shellcheck disable=SC2054 # The commas are QEMU's.
    local qemu=(
        "${bundled[@]}" image/host/qemu-system-x86_64 -L image/host
        -nodefaults -no-user-config -display none -no-reboot
        -accel tcg,thread=multi -cpu "$cpu" -smp 3 -m "$memory"
        -object "memory-backend-memfd,id=ram,size=$memory,share=on" -machine pc,memory-backend=ram
        -kernel image/vmlinuz -initrd initrd
        -append "'${arguments[*]}'"
        -drive file=image/root.erofs,format=raw,if=virtio,readonly=on
        -nic user,model=virtio-net-pci,ipv6=off,net=192.0.0.64/26,host=192.0.0.66,dns=192.0.0.67,dhcpstart=192.0.0.79
        -global virtio-net-pci.romfile=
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
    while sleep 2; do [[ ! -e ready ]] || mirror_network || true; done &
    wait -n
}
