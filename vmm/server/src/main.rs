//! `coppice-vmm`.

#[global_allocator]
static HEAP: coppice_server::CountedHeap = coppice_server::CountedHeap;

fn main() -> std::process::ExitCode {
    coppice_server::main()
}
