#!/usr/bin/env bash
# A qemu guest on one of Debian's kernels. Its root is this machine's, or for arm64 a small Debian,
# read-only under a layer in memory. It has no network card. Sourced, not run.

# shellcheck source=scripts/proof/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

# Debian links kmod's names to /bin/kmod, which an unpacked copy is not.
kmod_as() { (exec -a "$1" kmod "${@:2}"); }

# Debian does not package netdevsim, the only card that takes an offloaded chain without hardware.
build_netdevsim() {
    local series=6.1
    local sources=linux-source-$series folder=$tools/netdevsim
    grep -qs netdevsim "$modules/modules.dep" && return
    unpack "linux-headers-$release" "linux-headers-${release%-amd64}-common" \
        "linux-kbuild-$series" "$sources"
    mkdir -p "$folder"
    tar -xf "$debian/usr/src/$sources.tar.xz" -C "$folder" --strip-components=4 \
        "$sources/drivers/net/netdevsim"
    make -s -C "$debian/usr/src/linux-headers-${release%-amd64}-common" \
        O="$debian/usr/src/linux-headers-$release" M="$folder" CONFIG_NETDEVSIM=m modules
    cp "$folder/netdevsim.ko" "$modules/kernel/"
    kmod_as depmod -b "$kernel" "$release"
}

# unpack_kernel META_PACKAGE: newer kernels come in four packages, each with the release in its name.
unpack_kernel() {
    local image packages
    image=$(apt-cache "${apt_options[@]}" depends "$1" | sed -n 's/.*Depends: \(linux-image-[0-9]\)/\1/p')
    mapfile -t packages < <(apt-cache "${apt_options[@]}" depends "$image" |
        sed -nE 's/.*Depends: (linux-(base|binary|modules)-[0-9])/\1/p')
    rm -rf "$kernel"
    unpack_into "$kernel" "$image" "${packages[@]}"
    [[ -e $kernel/lib ]] || ln -s usr/lib "$kernel/lib"
    find "$kernel" -name 'vmlinuz*' -type f -exec mv {} "$kernel/image" \; -quit
    kmod_as depmod -b "$kernel" "${image#linux-image-}"
    echo "${image#linux-image-}" >"$kernel/release"
}

# What the tests run in the guest, for a machine of another architecture.
unpack_userland() {
    local packages
    mapfile -t packages < <(with_dependencies bash dash coreutils sed grep util-linux mount kmod \
        iproute2 nftables iptables conntrack netbase libgcc-s1 busybox-static)
    unpack_into "$userland" "${packages[@]}"
    mkdir -p "$userland"/{proc,sys,dev,run,tmp}
}

# fetch_guest 6.1|6.12|newest|arm64: gets the kernel that `in_guest` then boots. The last is
# Debian 13's 6.12.
fetch_guest() {
    local name=$1
    kernel=$tools/kernels/$name
    unpack_with_libraries qemu-system-x86 qemu-system-common qemu-system-data seabios
    unpack_with_libraries kmod busybox-static cpio xz-utils
    userland=/ programs=$debian console=ttyS0
    machine=(qemu-system-x86_64 -cpu Westmere)
    if [[ $name == arm64 ]]; then
        unpack_with_libraries qemu-system-arm
        userland=$tools/arm64/userland programs=$tools/arm64/userland console=ttyAMA0
        machine=(qemu-system-aarch64 -machine virt -cpu cortex-a72)
        [[ -d $userland/tmp ]] || (use_suites arm64 bookworm && unpack_userland)
    fi
    [[ -e $kernel/release ]] || (
        case $name in
        6.1) update_apt Linux && unpack_kernel linux-image-amd64 ;;
        6.12) update_apt Linux && unpack_kernel linux-image-6.12-amd64 ;;
        newest) use_suites amd64 trixie-backports trixie && unpack_kernel linux-image-amd64 ;;
        arm64) use_suites arm64 trixie && unpack_kernel linux-image-arm64 ;;
        *) die "there is no kernel $name; name 6.1, 6.12, newest or arm64" ;;
        esac
    )
    release=$(<"$kernel/release")
    modules=$kernel/lib/modules/$release
}

write_initramfs() {
    local root=$1/initramfs module name
    mkdir -p "$root"/{bin,modules,host,layer,root}
    cp "$programs/bin/busybox" "$root/bin/"
    while read -r module; do
        name=$(basename "$module" .xz)
        xz --decompress --force --stdout "$module" >"$root/modules/$name"
        echo "$name"
    done < <(kmod_as modprobe -d "$kernel" -S "$release" --show-depends -a \
        virtio_pci 9pnet_virtio 9p overlay | awk '$1 == "insmod" && !seen[$2]++ { print $2 }') \
        >"$root/order"
    cat >"$root/init" <<'INIT'
#!/bin/busybox sh
set -e
/bin/busybox --install -s /bin
for module in $(cat /order); do insmod "/modules/$module"; done
mount -t 9p -o trans=virtio,ro,cache=loose,msize=512000 host /host
mount -t tmpfs -o mode=755 layer /layer
mkdir /layer/upper /layer/work
mount -t overlay -o lowerdir=/host,upperdir=/layer/upper,workdir=/layer/work root /root
mount -t proc proc /root/proc
mount -t sysfs sysfs /root/sys
mount -t devtmpfs dev /root/dev
ln -s /proc/self/fd /root/dev/fd
ln -s fd/0 /root/dev/stdin
ln -s fd/1 /root/dev/stdout
mkdir /root/dev/shm
mount -t tmpfs -o mode=755 run /root/run
mkdir /root/run/share
mount -t 9p -o trans=virtio,msize=512000 share /root/run/share
exec switch_root /root /bin/bash /run/share/start
INIT
    chmod +x "$root/init"
    (cd "$root" && find . | cpio --quiet -o -H newc) >"$1/initramfs.cpio"
}

need_guest() { grep -qs "^share /run/share 9p" /proc/mounts || die "this step is for the guest"; }

# Ends the guest, and makes this the status of `in_guest`.
leave_guest() {
    echo "$1" >/run/share/status
    sync
    echo o >/proc/sysrq-trigger
    # The first process may not end, and no program can be started any more.
    while true; do :; done
}

# in_guest COMMAND...: runs it as the guest's first process, here, with PATH and SLUICE_* set.
# The files in $pinned are copied at the start, so that a rebuild cannot change them midway. The
# slow mitigations are off, but not by `mitigations=off`, under which the verifier lets more through.
pinned=()
in_guest() {
    local share status name read_only=security_model=none,readonly=on,multidevs=remap
    share=$(mktemp -d)
    write_initramfs "$share"
    ((${#pinned[@]} == 0)) || cp --parents "${pinned[@]}" "$share"
    {
        for name in PATH LD_LIBRARY_PATH KUBEBUILDER_ASSETS RUST_TEST_THREADS "${!SLUICE_@}"; do
            printf 'export %s=%q\n' "$name" "${!name:-}"
        done
        if [[ $userland != / ]]; then
            printf 'mkdir -p %q\n' "$repository"
            printf 'mount -t 9p -o trans=virtio,ro,cache=loose,msize=512000 repository %q\n' "$repository"
            printf 'mount -t tmpfs tmpfs %q\n' "$(dirname "${pinned[-1]}")"
        fi
        for name in "${pinned[@]}"; do
            printf 'install -D %q %q\n' "/run/share$name" "$name"
        done
        printf 'mkdir -p /lib/modules && ln -sfn %q /lib/modules/\n' "$modules"
        printf 'cp %q /bin/ && ln -sf /bin/kmod /sbin/modprobe\n' "$programs/bin/kmod"
        printf 'cd %q\n' "$repository"
        declare -f leave_guest
        echo "echo \"Linux \$(uname -rv)\"; ${*@Q}; leave_guest \$?"
    } >"$share/start"

    timeout --foreground "${SLUICE_GUEST_TIMEOUT:-2h}" "${machine[@]}" \
        -L "$debian/usr/share/qemu" -L "$debian/usr/share/seabios" \
        -accel tcg -smp "${SLUICE_GUEST_CPUS:-1}" -m 3G \
        -nodefaults -nic none -display none -no-reboot -serial stdio \
        -kernel "$kernel/image" -initrd "$share/initramfs.cpio" \
        -append "console=$console quiet panic=-1 security=selinux pti=off spectre_v2=off mds=off" \
        -virtfs "local,path=$userland,mount_tag=host,$read_only" \
        -virtfs "local,path=$repository,mount_tag=repository,$read_only" \
        -virtfs "local,path=$share,mount_tag=share,security_model=none" </dev/null || true
    status=$(cat "$share/status" 2>/dev/null) || echo "The guest crashed or ran out of time." >&2
    rm -r "$share"
    return "${status:-1}"
}
