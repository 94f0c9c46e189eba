#!/bin/sh
# Installs the linker that AMD's GPU targets need, and the LLVM tools that check its output.
set -eu

version=19

if command -v "ld.lld-$version" >/dev/null && command -v "llvm-objdump-$version" >/dev/null; then
    exit 0
fi
if ! command -v apt-get >/dev/null; then
    echo "There is no apt-get here. Install lld and LLVM's tools, version $version or later." >&2
    exit 1
fi
[ "$(id -u)" = 0 ] && as_root= || as_root=sudo
$as_root apt-get update --quiet=2
$as_root env DEBIAN_FRONTEND=noninteractive \
    apt-get install --quiet=2 --no-install-recommends "lld-$version" "llvm-$version"
