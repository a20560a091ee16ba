//! What the network's tests share.

pub use coppice_tests::internet::*;
pub use coppice_tests::*;

/// A script that fetches the page of the host `$0`.
pub const FETCH: &str = r#"exec 3<>"/dev/tcp/$0/80" && printf '\r\n' >&3 && tail -n 1 <&3"#;
pub const REFUSED: &str = "Connection refused";
pub const UNKNOWN: &str = "Name or service not known";

/// Prints a wheel in Base64.
pub const MAKE_WHEEL: &str = r"
    mkdir -p /tmp/w/leaf-1.dist-info && cd /tmp/w && echo 'print(6 * 7)' >leaf.py &&
    printf 'Metadata-Version: 2.1\nName: leaf\nVersion: 1\n' >leaf-1.dist-info/METADATA &&
    printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\n' >leaf-1.dist-info/WHEEL &&
    touch leaf-1.dist-info/RECORD && python3 -Sm zipfile -c ../w.zip * && base64 -w 0 ../w.zip";
pub const WHEEL_INDEX: &str = r#"<a href="/leaf-1-py3-none-any.whl">leaf</a>"#;
/// Prints 42.
pub const INSTALL_WHEEL: &str = "pip install --no-cache-dir --disable-pip-version-check \
    --timeout 600 --trusted-host index.test --index-url http://index.test:8080/simple leaf >&2 && \
    python3 -m leaf";

/// The address at which [`FETCH`] reached the server, or the end of bash's complaint.
pub fn fetched(stdout: &str, stderr: &str) -> String {
    let complaint = stderr.lines().find(|line| !line.starts_with("coppice: "));
    stdout.to_owned() + complaint.and_then(|line| line.rsplit(": ").next()).unwrap_or("")
}

#[track_caller]
pub fn set_network(sandbox: &Sandbox, network: Value) {
    let reply =
        sandbox.vmm.put(&format!("{}/network", sandbox.path()), json!({"network": network}));
    assert_eq!(reply["network"], network);
}

#[track_caller]
pub fn audit(vmm: &Vmm, query: &str) -> Vec<Value> {
    serde_json::from_value(vmm.get(&format!("/v1/audit?{query}"))["entries"].take()).unwrap()
}

/// Each of its denials as `DENIED TARGET`, without repeats.
#[track_caller]
pub fn denials(sandbox: &Sandbox) -> Vec<String> {
    let line = |entry: &Value| format!("{} {}", text(&entry["denied"]), text(&entry["target"]));
    let mut lines: Vec<_> =
        audit(sandbox.vmm, &format!("sandbox={}", sandbox.id)).iter().map(line).collect();
    lines.dedup();
    lines
}

/// The `coppice-net` that a monitor has started.
#[track_caller]
pub fn helper_of(vmm: &Vmm) -> u32 {
    descendants_named(vmm.pid(), "coppice-net")[0]
}
