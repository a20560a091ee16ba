# shellcheck shell=bash disable=SC2154 # common.sh sets the folders.
# What the builds of Wasm tools share. Needs common.sh.

readonly runner=$checkout/guest/wasm/runner

# runner_cargo COMMAND [ARG...]: its products go to the cache, so that Wasmtime is compiled once for
# all checkouts.
runner_cargo() (cd "$runner" && CARGO_TARGET_DIR=$cache/wasm-target cargo "$1" --locked "${@:2}")

# Prints the folder of a crate in the runner's lock file, which Cargo fetches and checks.
crate_source() {
    runner_cargo metadata --quiet --format-version 1 |
        jq -r --arg name "$1" '.packages[] | select(.name == $name).manifest_path | rtrimstr("/Cargo.toml")'
}

# Where Rust keeps its linkers, which serve for C too. Rustup's toolchain has no Wasm library.
rust_linkers() { printf '%s\n' "$(rustc --print target-libdir)/../bin"; }

# Compiles C for WASI preview 1. With the stack first in memory, overflowing it is a trap.
wasm_cc() {
    PATH=$(rust_linkers)/gcc-ld:$PATH clang --target=wasm32-wasi --sysroot=/usr -O2 \
        -fuse-ld="${wasm_linker:-$(rust_linkers)/gcc-ld/wasm-ld}" -Wl,--stack-first,--strip-all "$@"
}

# Names a product after these files and folders of the checkout.
digest_of() (cd "$checkout" && find "$@" -type f -print0 | LC_ALL=C sort -z | xargs -0 sha256sum | digest)

# publish PRODUCT NAME: links target/wasm/NAME to it, for the tests and the benchmark.
publish() {
    mkdir -p -- "$checkout/target/wasm"
    ln -sfT -- "$1" "$checkout/target/wasm/$2"
}
