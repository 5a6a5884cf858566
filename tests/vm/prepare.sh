#!/usr/bin/env bash
# Makes, in the directory given, what the VM boots: Debian 12's 6.12 kernel with its modules, netdevsim built for
# it, and an initramfs. Also unpacks the iproute2 of bookworm-backports, which knows packet offload.
# Nothing is installed, and the machine's own apt lists are not touched.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
stamp=$(cat "$0" "$here/init" | sha256sum)
[[ $(cat "$1/stamp" 2>/dev/null) == "$stamp" ]] && exit
rm -rf "$1" && mkdir -p "$1"/{lists/partial,debs,tree,iproute2,netdevsim,initramfs} && cd "$1"

signed="[arch=amd64 signed-by=/usr/share/keyrings/debian-archive-keyring.gpg]"
cat >sources.list <<END
deb $signed http://deb.debian.org/debian bookworm main
deb $signed http://deb.debian.org/debian bookworm-backports main
deb $signed http://deb.debian.org/debian-security bookworm-security main
END
source "$here/../../scripts/private_apt.sh"
needs() { apt-cache "${private[@]}" depends "$1" | sed -n "s/.*Depends: \($2.*\)/\1/p" | head -1; }
image=$(needs linux-image-6.12-amd64 linux-image-6)
release=${image#linux-image-}
headers=linux-headers-$release
(cd debs && apt-get "${private[@]}" -qq download "$image" "$headers" "$(needs "$headers" 'linux-headers.*common')" \
    "$(needs "$headers" linux-kbuild)" linux-source-6.12 iproute2/bookworm-backports)
dpkg-deb -x debs/iproute2_*.deb iproute2
printf '%s\n' debs/linux-*.deb | xargs -P2 -I{} dpkg-deb -x {} tree
[[ -d tree/lib ]] || ln -s usr/lib tree/lib
modules=$PWD/tree/lib/modules/$release

tar -xf tree/usr/src/linux-source-6.12.tar.xz -I 'xz -T0' -C netdevsim --strip-components=4 \
    linux-source-6.12/drivers/net/netdevsim
# The kernel offers a device an SA with ESN only if the driver has this callback. It is our one change.
sed -i 's/^static const struct xfrmdev_ops nsim_xfrmdev_ops = {/static void nsim_advance_esn(struct xfrm_state *xs) {}\n&\n\t.xdo_dev_state_advance_esn = nsim_advance_esn,/' \
    netdevsim/ipsec.c
grep -q nsim_advance_esn netdevsim/ipsec.c
sed -i "s| /usr/src/| $PWD/tree/usr/src/|" "tree/usr/src/$headers/Makefile"
make -s -j"$(nproc)" -C "tree/usr/src/$headers" M="$PWD/netdevsim" CC=cc CONFIG_NETDEVSIM=m CONFIG_DEBUG_INFO_BTF_MODULES= modules
cp netdevsim/netdevsim.ko "$modules/kernel/"
depmod -b tree "$release"

mkdir initramfs/{bin,modules}
cp "$(command -v busybox)" initramfs/bin/
cp "$here/init" initramfs/
count=10
for file in $(modprobe -d tree -S "$release" --show-depends -a virtio_pci 9pnet_virtio 9p overlay | awk '$1 == "insmod" && !seen[$2]++ {print $2}'); do
    count=$((count + 1))
    xz -dcf "$file" >"initramfs/modules/$count.ko"
done
(cd initramfs && find . | cpio -o -H newc --quiet) >initramfs.cpio
cp "tree/boot/vmlinuz-$release" vmlinuz
mkdir modules && mv "$modules" modules/
rm -rf debs lists tree netdevsim initramfs
echo "$stamp" >stamp
