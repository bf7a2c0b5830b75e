#!/bin/sh
# Builds the Dockerfile with buildah, which needs no engine. Run it as root. Usage: build_image.sh FOLDER [OPTION...]
# The base is made with debootstrap, and trusts what this machine trusts. FOLDER keeps both images.
set -eu
mkdir -p "$1"
folder=$(cd "$1" && pwd)
shift
buildah() { command buildah --storage-driver vfs --root "$folder/storage" --runroot "$folder/run" "$@"; }

if ! buildah inspect --type image neo-base >/dev/null 2>&1; then
    debootstrap --variant=minbase --include=python3,python3-venv,ca-certificates bookworm "$folder/base"
    rm -f "$folder"/base/var/cache/apt/archives/*.deb
    cp /etc/ssl/certs/ca-certificates.crt "$folder/base/etc/ssl/certs/"
    printf '[global]\ncert = /etc/ssl/certs/ca-certificates.crt\n' >"$folder/base/etc/pip.conf"
    container=$(buildah from scratch)
    buildah add -q "$container" "$folder/base" /
    buildah config --env PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin "$container"
    buildah commit -q --rm "$container" neo-base
    rm -rf "$folder/base"
fi
buildah bud --isolation chroot --pull-never --build-arg BASE=localhost/neo-base -t neo-compile "$@" "$(dirname "$0")/../.."
buildah rmi --prune >/dev/null
