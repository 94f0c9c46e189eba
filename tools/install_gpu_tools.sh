#!/bin/sh
# Installs what AMD's GPU targets are linked and checked with: lld, LLVM's tools, and a C++
# compiler to read HIP's header. The header goes in the given folder, without HIP's library.
set -eu

folder=$1
version=19

missing=
command -v "ld.lld-$version" >/dev/null || missing="$missing lld-$version"
command -v "llvm-objdump-$version" >/dev/null || missing="$missing llvm-$version"
command -v c++ >/dev/null || missing="$missing g++"
if [ -z "$missing" ] && [ -d "$folder/usr/include/hip" ]; then
    exit 0
fi
if ! command -v apt-get >/dev/null; then
    echo "There is no apt-get here. Install lld and LLVM $version or later, and HIP's header." >&2
    exit 1
fi

[ "$(id -u)" = 0 ] && as_root= || as_root=sudo
if [ -n "$missing" ] || ! apt-cache show libamdhip64-dev >/dev/null 2>&1; then
    $as_root apt-get update --quiet=2
    # shellcheck disable=SC2086
    $as_root env DEBIAN_FRONTEND=noninteractive \
        apt-get install --quiet=2 --no-install-recommends $missing
fi

mkdir -p "$folder"
cd "$folder"
apt-get download --quiet=2 -o APT::Sandbox::User="$(id -un)" libamdhip64-dev
dpkg --extract libamdhip64-dev_*.deb .
rm libamdhip64-dev_*.deb
