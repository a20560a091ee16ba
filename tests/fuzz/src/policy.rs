//! The policy of tools.

use coppice_vmm::{Config, Dispatcher};

pub fn run(input: &[u8]) -> bool {
    static CONFIG: std::sync::LazyLock<Config> = std::sync::LazyLock::new(Config::default);
    let (_folder, path) = crate::file_of(input);
    let Err(error) = Dispatcher::new(&CONFIG, Some(&path), None) else { return true };
    assert!(error.to_string().contains("line "), "a mistake has no line: {error}");
    false
}

pub fn seeds() -> Vec<Vec<u8>> {
    let wasm = "[tools.a]\ntier = 'wasm'\nmodule = '/opt/a.cwasm'\nargs = ['b']\nfuel = 9\nstateful = true\n\
        http = ['a.example', 'http://[::1]:80']\nread = ['/srv']\nenv = {A = 'b'}\ntimeout_ms = 5\n";
    let process = "\u{feff}[tools.b]\r\ntier = \"process\"\r\nargv = [\"true\"]\r\nwrite = [\"/tmp/a\"]\r\n\
        cpus = 0.5\r\nprocesses = 2\r\nmemory_mib = 9\r\noutput_bytes = 9\r\nnetwork = true\r\nfork = true\r\n";
    vec![wasm.into(), process.into()]
}
