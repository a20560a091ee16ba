use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

const WASM: &str = "[tools.a]\ntier = 'wasm'\nmodule = '/t/a.cwasm'\n";
const PROCESS: &str = "[tools.b]\ntier = 'process'\nargv = ['cat']\n";

#[test]
fn a_mistake_is_refused_with_its_line_and_cause() {
    for (start, rest, line, cause) in [
        (WASM, "raed = []", 4, "unknown field `raed`"),
        (WASM, "read = '/data'", 4, "expected a sequence"),
        (WASM, "read = [\n'/data',\n'data']", 6, "absolute"),
        (WASM, "write = ['/data/../etc']", 4, "no `..`"),
        (WASM, "write = ['/t/']", 3, "native code, which `a` could rewrite"),
        (WASM, "timeout_ms = 0", 4, "`timeout_ms` is from 1"),
        (WASM, "memory_mib = -1", 4, "-1"),
        (WASM, "http = ['https://example.com/path']", 4, "not a server"),
        (WASM, "http = ['*.example.com']", 4, "not a server"),
        (WASM, "http = ['ftp://example.com']", 4, "not a server"),
        (WASM, "env = { 'A=B' = 'c' }", 4, "no `=`"),
        (WASM, "args = [\"\\u0000\"]", 4, "NUL"),
        (WASM, "network = true", 4, "`network` is only for the process tier"),
        (WASM, WASM, 4, "duplicate"),
        (WASM, "fuel = ", 4, ""),
        (PROCESS, "http = ['example.com']", 4, "`http` cannot be enforced"),
        (PROCESS, "fuel = 5", 4, "`fuel` cannot be enforced"),
        (PROCESS, "cpus = nan", 4, "`cpus` is from"),
        (PROCESS, "[tools.c]\ntier = 'wasm'", 5, "needs a `module`"),
        (PROCESS, "[tools.c]\ntier = 'vm'", 5, "`wasm` or `process`"),
        (PROCESS, "[tools.c]\nargv = []", 4, "missing field `tier`"),
        (PROCESS, "[tools.'c/d']\ntier = 'wasm'", 4, "a name has"),
        (PROCESS, "[tool.c]", 4, "unknown field `tool`"),
    ] {
        let plain = format!("{start}{rest}\n");
        for text in [format!("\u{feff}{}", plain.replace('\n', "\r\n")), plain] {
            let error = Policy::parse(text.as_bytes()).err().unwrap_or_default();
            let is_right = error.starts_with(&format!("line {line}: ")) && error.contains(cause);
            assert!(is_right, "{rest}: {error:?}");
        }
    }
}

#[test]
fn grants_are_brought_to_one_spelling() {
    let grants = "read = ['//data/./in/']\nhttp = ['Example.COM', 'http://[::1]', 'http://h:81/']";
    let policy = Policy::parse(format!("{WASM}{grants}").as_bytes()).unwrap();
    assert_eq!(policy.tools["a"].read, ["/data/in"]);
    let Program::Wasm(wasm) = &policy.tools["a"].program else { panic!() };
    let origins: Vec<_> = wasm.http.iter().map(|to| (to.tls, &*to.host, to.port)).collect();
    assert_eq!(origins, [(true, "example.com", 443), (false, "[::1]", 80), (false, "h", 81)]);
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default()
    })]

    #[test]
    fn a_damaged_policy_is_read_or_refused_with_a_line_that_it_has(edits: [(usize, u8); 2]) {
        let mut text = format!("{WASM}http = ['http://h:81']\n{PROCESS}cpus = 0.5").into_bytes();
        for (at, byte) in edits {
            text.insert(at % text.len(), byte);
        }
        if let Err(error) = Policy::parse(&text) {
            let line: usize = error["line ".len()..].split(':').next().unwrap().parse().unwrap();
            prop_assert!((1..=text.split(|&byte| byte == b'\n').count()).contains(&line));
        }
    }
}
