#!/usr/bin/env bash
# Installs the Debian packages that the tests use. Without root it names them, and the tests that need them skip.
set -euo pipefail
wanted=(chromium chromium-driver gcc iproute2 libc6-dev libegl1 libgl1 libglib2.0-0 libosmesa6 munge
    qemu-user slurm-client slurmctld slurmd)
missing=()
for package in "${wanted[@]}"; do
    dpkg-query -W -f='${Status}' "$package" 2> /dev/null | grep -q 'ok installed' || missing+=("$package")
done
if [ ${#missing[@]} = 0 ]; then
    exit 0
elif [ "$(id -u)" = 0 ] && command -v apt-get > /dev/null; then
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}" > /dev/null
else
    echo "Some tests need these Debian packages, or their like: ${missing[*]}" >&2
fi
