#!/usr/bin/env bash
# Builds the Dockerfile with no Docker engine and no image registry, on a base of Debian and conda-forge's Python.
# Requires root, Debian, buildah, debootstrap and micromamba. Packages come from the host's configured repositories.
#   docker/build-without-registry.sh STORE [options for buildah build]
# The image is "finish-guard", in the buildah store under the directory STORE.
set -euo pipefail
repo=$(cd "$(dirname "$0")/.." && pwd)
store=$(realpath "${1:?specify a directory for the image store}")
shift
temp_directory=$(mktemp -d)
trap 'rm -rf "$temp_directory"' EXIT

buildah() { command buildah --root "$store/root" --runroot "$store/run" --storage-driver vfs "$@"; }

build_base_image() {
    local python release mirror container root
    python=$(sed -n 's/^ARG BASE=python:\(.*\)-slim$/\1/p' "$repo/Dockerfile")
    release=$(. /etc/os-release && echo "$VERSION_CODENAME")
    mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Origin: Debian' "Codename: $release" | sed -n 1p)
    container=$(buildah from scratch)
    root=$(buildah mount "$container")
    debootstrap --variant=minbase --include=ca-certificates \
        "$release" "$root" "${mirror:?apt has no Debian mirror: run apt-get update}" >&2
    micromamba create --quiet --yes --always-copy --prefix "$temp_directory/python" --relocate-prefix /usr/local \
        --override-channels --channel conda-forge "python=$python" >&2
    rm -rf "$temp_directory"/python/lib/{*.a,libicu*,*tcl*,*tk*,*sqlite*}  # Each build step copies the base.
    cp --archive --remove-destination "$temp_directory"/python/{bin,lib,ssl} "$root/usr/local"
    # debootstrap records the mirror's URL and the host's name and resolver configuration.
    rm -rf "$root"/etc/{apt/sources.list,hostname,resolv.conf} "$root"/var/{cache/apt,lib/apt/lists,log}/*
    rm -rf "$root"/usr/share/{doc,info,locale,man}
    buildah commit --quiet --rm "$container" finish-guard-base
}

# Prints a pip setting in pip's order of precedence: the environment variable, [install], then [global].
get_pip_setting() {
    python3 -m pip config list | sed -nE "s/^(:env:|install|global)\.$1='(.*)'$/\1 \2/p" |
        sed 's/^:env:/1/; s/^install/2/; s/^global/3/' | sort | sed -n '1s/^. //p'
}

buildah inspect --type image finish-guard-base &>/dev/null || build_base_image

echo '[global]' >"$temp_directory/pip.conf"
for name in index-url trusted-host proxy; do
    value=$(get_pip_setting $name)
    [ -z "$value" ] || echo "$name = $value" >>"$temp_directory/pip.conf"
done
secrets=(--secret "id=pip-conf,src=$temp_directory/pip.conf")
ca=$(get_pip_setting cert)
[ -z "$ca" ] || secrets+=(--secret "id=pip-ca,src=$ca")

# The default format, OCI, does not support HEALTHCHECK.
buildah build --isolation chroot --format docker --pull-never --build-arg BASE=localhost/finish-guard-base \
    "${secrets[@]}" --tag finish-guard "$@" "$repo"
