#!/usr/bin/env bash
# Unpacks the iproute2 of bookworm-backports into the directory given. Debian 12's does not know packet offload.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
[[ -x $1/bin/ip ]] && exit
rm -rf "$1" && mkdir -p "$1/work" && cd "$1/work"
source "$here/../../scripts/private_apt.sh" bookworm-backports
apt-get "${private[@]}" -qq download iproute2
dpkg-deb -x iproute2_*.deb ..
cd .. && rm -rf work
