//! Links the probe as a kernel: at a fixed address, and with no C runtime.

fn main() {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/link.ld");
    println!("cargo::rerun-if-changed=link.ld");
    for arg in ["-nostdlib", "-static", "-Wl,--no-pie", "-T", script] {
        println!("cargo::rustc-link-arg-bins={arg}");
    }
}
