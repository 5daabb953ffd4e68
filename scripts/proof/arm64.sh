#!/usr/bin/env bash
# Builds the daemon and its end-to-end tests for arm64. Sourced, not run.

: "${tools:?}"
arm64_target=aarch64-unknown-linux-gnu

# Debian 13's compiler, with its standard library for arm64. It runs on its own C library.
fetch_arm64_rust() {
    local folder=$tools/arm64/rust packages
    export RUSTC=$folder/rustc
    [[ -x $RUSTC ]] && return
    (
        use_suites amd64 trixie-backports trixie
        mapfile -t packages < <(with_dependencies rustc | grep -E '^(rustc|lib|zlib)')
        unpack_into "$folder" "${packages[@]}"
        use_suites arm64 trixie-backports trixie
        unpack_into "$folder" libstd-rust-dev
    )
    # Not sh: dash drops a variable with a dash in its name, as CARGO_BIN_EXE_kube-sluice has.
    install /dev/stdin "$RUSTC" <<SH
#!/bin/bash
libraries="$folder/usr/lib/x86_64-linux-gnu"
exec "\$libraries/ld-linux-x86-64.so.2" --library-path "\$libraries" "$folder/usr/bin/rustc" \\
    --sysroot "$folder/usr" "\$@"
SH
}

# Prints the path of the test program.
build_for_arm64() {
    {
        install_missing aarch64-linux-gnu-gcc=gcc-aarch64-linux-gnu \
            /usr/aarch64-linux-gnu/include/stdio.h=libc6-dev-arm64-cross
        [[ -d $(rustc --print target-libdir --target $arm64_target) ]] || fetch_arm64_rust
    } >&2
    CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc \
        built e2e test --test e2e --no-run --target $arm64_target --target-dir "$tools/arm64/build"
}
