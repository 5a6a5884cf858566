#!/usr/bin/env bash
# Puts User-mode Linux, built from Debian 12's 6.12 source, into the directory given. Debian's own build of it lacks
# nftables' inet family, conntrack zones and netdevsim. The build takes minutes, so checkouts share it through a cache.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
recipe=$(cat "$0" "$here/kernel.config" | sha256sum | cut -c-16)
[[ $(cat "$1/recipe" 2>/dev/null) == "$recipe" ]] && exit
rm -rf "$1" && mkdir -p "$1/work" && cd "$1/work"
source "$here/../../scripts/private_apt.sh" bookworm bookworm-security
version=$(apt-cache "${private[@]}" show --no-all-versions linux-source-6.12 | sed -n 's/^Version: //p')
cached=${XDG_CACHE_HOME:-$HOME/.cache}/pqslice/linux-$version-$recipe

# Fails if the source no longer has the text.
amend() { grep -q "$2" "$1" && sed -i "s/$2/$3/" "$1"; }

build() {
    echo "setup: building a kernel for the tests (some minutes, once on each machine)" >&2
    apt-get "${private[@]}" -qq download linux-source-6.12
    dpkg-deb --fsys-tarfile linux-source-*.deb | tar -xO ./usr/src/linux-source-6.12.tar.xz | xz -dT0 |
        tar -x --strip-components=1 --exclude='*/drivers/gpu/*.[ch]'
    # The kernel offers a device an SA with ESN only if the driver has this callback.
    amend drivers/net/netdevsim/ipsec.c '^static const struct xfrmdev_ops nsim_xfrmdev_ops = {' \
        'static void nsim_advance_esn(struct xfrm_state *xs) {}\n&\n\t.xdo_dev_state_advance_esn = nsim_advance_esn,'
    # ptrace sets all of a processor's registers or none, and with AMX they take this many bytes.
    amend arch/x86/um/user-offsets.c 'HOST_FP_SIZE, 2696' 'HOST_FP_SIZE, 11008'
    make -s ARCH=um KCONFIG_ALLCONFIG="$here/kernel.config" allnoconfig
    if grep ^CONFIG "$here/kernel.config" | grep -vxFf .config >&2; then
        echo "Linux $version dropped the options above; add what they depend on to $here/kernel.config" >&2
        exit 1
    fi
    # These only save the compiler's time, most of which goes into reading headers.
    local haste='-O1 -w -pipe -ftrack-macro-expansion=0 --param=ggc-min-heapsize=500000'
    make -s ARCH=um KCFLAGS="$haste" -j"$(nproc)" linux >/dev/null
    mkdir -p "${cached%/*}" && cp linux "$cached.$$" && mv "$cached.$$" "$cached"
}

[[ -x $cached ]] || build
cp "$cached" ../linux
cd .. && rm -rf work
echo "$recipe" >recipe
