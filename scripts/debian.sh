#!/usr/bin/env bash
# Gets Debian's packages for the tests and the proofs. Sourced, not run. The caller sets $tools,
# and defines `die`.

: "${tools:?}"

have() { command -v "$1" >/dev/null; }

as_root() {
    if ((EUID == 0)); then "$@"; else sudo "$@"; fi
}

apt_updated=
update_apt() {
    have apt-get || die "install $* with your package manager, then run this again"
    [[ $apt_updated ]] || as_root apt-get update -qq
    apt_updated=yes
}

# install_missing PROGRAM=PACKAGE...: installs the package of each program that is not on PATH.
# The path of a file can stand for a program.
install_missing() {
    local pair missing=()
    for pair; do
        have "${pair%=*}" || [[ $pair == /* && -e ${pair%=*} ]] || missing+=("${pair#*=}")
    done
    ((${#missing[@]})) || return 0
    update_apt "${missing[@]}"
    as_root env DEBIAN_FRONTEND=noninteractive \
        apt-get install -qy --no-install-recommends "${missing[@]}"
}

# The options of every apt command below. With none, they use this machine's own packages.
apt_options=()

# use_suites ARCHITECTURE SUITE...: takes packages from those suites of this machine's Debian
# mirror, as for a machine that has none installed. apt's own settings stay as they are. Call it
# in a subshell.
use_suites() {
    local folder=$tools/apt/$1-$2 suite
    update_apt "packages of Debian's $2"
    mkdir -p "$folder/lists/partial"
    for suite in "${@:2}"; do
        apt-get indextargets --format "deb \$(REPO_URI) $suite main" 'Identifier: Packages' \
            'Label: Debian'
    done | sort -u >"$folder/sources.list"
    [[ -s $folder/sources.list ]] || return 1
    apt_options=(-o "Dir::Etc::sourcelist=$folder/sources.list" -o Dir::Etc::sourceparts=-
        -o "Dir::State::lists=$folder/lists" -o Dir::State::status=/dev/null
        -o "Dir::Cache=$folder" -o "APT::Architecture=$1" -o "APT::Architectures=$1"
        -o "APT::Default-Release=$2")
    apt-get "${apt_options[@]}" -o APT::Default-Release= update -qq
}

# unpack_into FOLDER PACKAGE...: unpacks packages. Installing them would start servers, turn on a
# firewall, add a kernel to the boot menu, or remove Docker's containerd.
unpack_into() {
    local folder=$1 download package
    update_apt "${@:2}"
    mkdir -p "$folder"
    download=$(mktemp -d "$folder/download.XXXXXX")
    if ! (cd "$download" && apt-get "${apt_options[@]}" -o "APT::Sandbox::User=$(id -un)" \
        download -qq "${@:2}"); then
        rm -r "$download"
        return 1
    fi
    for package in "$download"/*.deb; do dpkg-deb -x "$package" "$folder"; done
    rm -r "$download"
}

# Prints these packages, and those that an installation of them would add or upgrade.
with_dependencies() {
    apt-get "${apt_options[@]}" --simulate install --no-install-recommends --reinstall "$@" |
        awk '$1 == "Inst" { print $2 }'
}
