#!/bin/sh
# Runs the kernel's tests on an emulated 64-bit Arm processor. It needs pip, and Debian with the package qemu-user.
# Arguments go to pytest in place of selection.txt, which reaches every kind of generated code.
set -eu
cd "$(dirname "$0")/../.."
root=${ARM_ROOT:-$PWD/build/arm}

if [ ! -e "$root/complete" ]; then
    mkdir -p "$root/apt/lists/partial" "$root/apt/archives/partial"
    apt() {
        apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o Debug::NoLocking=1 \
            -o Dir::State="$root/apt" -o Dir::State::status=/dev/null -o Dir::Cache="$root/apt" "$@"
    }
    apt update
    apt install --download-only --no-install-recommends python3 libstdc++6
    for package in "$root"/apt/archives/*.deb; do dpkg-deb --extract "$package" "$root"; done
    [ -e "$root/lib" ] || ln -s usr/lib "$root/lib"

    version=$(readlink "$root/usr/bin/python3" | tr -d a-z)
    python3 -m pip install --quiet --target "$root/packages" --python-version "$version" --only-binary :all: \
        --platform manylinux2014_aarch64 --platform manylinux_2_27_aarch64 --platform manylinux_2_28_aarch64 \
        . pytest hypothesis
    touch "$root/complete"
fi

[ $# -gt 0 ] || set -- @tests/processors/selection.txt
PYTHONPATH=$root/packages exec qemu-aarch64 -cpu cortex-a72 -L "$root" "$root/usr/bin/python3" -m pytest "$@"
