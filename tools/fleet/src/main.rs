//! `coppice node`.

fn main() -> std::process::ExitCode {
    coppice_fleet::main()
}
