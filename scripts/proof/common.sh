#!/usr/bin/env bash
# What the proofs share: fetching programs, waiting, and reporting. Sourced, not run.

repository=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
tools=${SLUICE_TOOLS:-$repository/target/tools}
debian=$tools/debian
PATH=$debian/usr/bin:$debian/usr/sbin:$debian/bin:$debian/sbin:$PATH:/usr/sbin:/sbin
export LD_LIBRARY_PATH=$debian/usr/lib/x86_64-linux-gnu:$debian/lib/x86_64-linux-gnu
cd "$repository" || exit

pod_networks=10.244.0.0/16,fd00:244::/48

die() {
    echo "FAILED: $*" >&2
    exit 1
}

proved() { echo "ok: $*"; }

# shellcheck source=scripts/debian.sh
source scripts/debian.sh

need_root() { ((EUID == 0)) || die "run this as root"; }

# Unpacks Debian packages under $debian, unless they are there.
unpack() {
    local package
    for package; do
        [[ -d $debian/unpacked/$package ]] && continue
        unpack_into "$debian" "$package" || die "cannot download $package; this needs Debian 12"
        mkdir -p "$debian/unpacked/$package"
    done
}

# Unpacks packages, and the libraries that they need and the machine lacks.
unpack_with_libraries() {
    local libraries
    [[ -d $debian/unpacked/$1 ]] && return
    update_apt "$@"
    mapfile -t libraries < <(with_dependencies "$@" | grep ^lib |
        grep -vxF "$(dpkg-query --show --showformat '${Package}\n')")
    unpack "${libraries[@]}" "${@:2}" "$1"
}

# from_conda PROGRAM PACKAGE...: puts PROGRAM on PATH, unless it is there.
from_conda() {
    local prefix=$tools/conda-$1
    have "$1" && return
    if [[ ! -x $prefix/bin/$1 ]]; then
        have micromamba || die "put $1 on PATH, or micromamba to fetch it with"
        micromamba create -qy -p "$prefix" -c conda-forge "${@:2}" >&2
    fi
    PATH=$PATH:$prefix/bin
}

# A PrometheusRule's spec is a rule file.
alert_rules() { sed '1,/^spec:/d' manifests/components/monitoring/alerts.yaml; }

# configure_manifests FROM TO API_SERVER [COMPONENT...]: a copy, edited as a user would.
configure_manifests() {
    local file=$2/kustomization.yaml component
    rm -rf "$2"
    cp -r "$1" "$2"
    sed -i "s|- API_SERVER=.*|&$3|; s|- CLUSTER_CIDR=.*|&$pod_networks|" "$file"
    for component in "${@:4}"; do
        sed -i "s|^# \(- components/$component\)$|\1|" "$file"
        grep -qx -- "- components/$component" "$file" || die "$component is not listed"
    done
}

# Puts etcd, Kubernetes' programs, helm and promtool on PATH.
fetch_test_tools() {
    KUBEBUILDER_ASSETS=$(scripts/fetch-tools)
    export KUBEBUILDER_ASSETS
    PATH=$KUBEBUILDER_ASSETS:$PATH
}

# built TARGET CARGO_ARGUMENT...: runs Cargo, and prints the path of the target's executable.
built() {
    cargo "${@:2}" --quiet --locked --message-format=json-render-diagnostics |
        jq -ser --arg name "$1" 'map(select(.target.name == $name) | .executable // empty) | last'
}

# eventually WHAT COMMAND...: tries for three minutes, times SLUICE_TEST_SLOWDOWN.
eventually() {
    local deadline=$((SECONDS + 180 * ${SLUICE_TEST_SLOWDOWN:-1})) output
    until output=$("${@:2}" 2>&1); do
        ((SECONDS < deadline)) || die "waited for $1; last saw: $output"
        sleep 1
    done
}

# prints PATTERN COMMAND...: whether a line of the command's output matches.
prints() {
    local output
    output=$("${@:2}" 2>&1) || true
    grep -qE -- "$1" <<<"$output" || {
        echo "$output" >&2
        return 1
    }
}
