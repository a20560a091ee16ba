//! `coppice-vmm`.

fn main() -> std::process::ExitCode {
    coppice_server::main()
}
