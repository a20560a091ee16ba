//! Keeps the program small, since nearly all of it is resident in every monitor.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-link-arg-bins=-Wl,--icf=all,-z,pack-relative-relocs");
}
