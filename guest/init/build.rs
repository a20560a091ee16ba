//! Compiles the Node addon that init carries. Cargo cannot yet make one crate embed another's library.

use std::env;
use std::process::Command;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let source = "addon/openssl_random.rs";
    println!("cargo::rerun-if-changed={source}");
    let status = Command::new(env::var("RUSTC")?)
        .args(["--edition=2024", "--crate-type=cdylib", "--deny=warnings", source])
        .args(["-Copt-level=s", "-Cpanic=abort", "-Cstrip=symbols", "-Clink-arg=-nostdlib"])
        .args(["--out-dir", &env::var("OUT_DIR")?])
        .status()?;
    if status.success() { Ok(()) } else { Err(format!("rustc ended with {status}").into()) }
}
