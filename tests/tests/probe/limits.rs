//! The limits of `docs/limits.md` that no other topic meets: each is refused by name, and harms nothing.

use std::collections::BTreeMap;

use crate::support::*;

fn many(count: usize, value_bytes: usize) -> BTreeMap<String, String> {
    (0..count).map(|n| (format!("k{n}"), "v".repeat(value_bytes))).collect()
}

#[test]
fn what_is_over_a_limit_is_refused_by_name() {
    let kernel = binary("coppice-probe");
    let vmm = Vmm::probe()
        .image("wordy", json!({"kernel": kernel, "boot_args": "a".repeat(2048)}))
        .image("huge", json!({"kernel": kernel, "source": "a".repeat(1 << 20)}))
        .start();
    vmm.create_with(json!({"labels": many(64, 1), "env": many(2, 100 << 10)})).delete();
    let sandbox = vmm.create();
    for (body, cause) in [
        (json!({"labels": many(65, 1)}), "labels"),
        (json!({"labels": many(1, 4097)}), "labels"),
        (json!({"env": many(3, 100 << 10)}), "environment"),
        (json!({"image": "wordy"}), "command line"),
        (json!({"image": "huge"}), "1 MiB"),
    ] {
        assert_400(vmm.try_create(body), cause);
    }
    assert_400(sandbox.try_post("exec", json!({"command": "x".repeat(5 << 20)})), "too long");
    assert_400(sandbox.try_post("tools/json", json!("x".repeat(17 << 20))), "16 MiB");
    let nested = (0..200).fold(json!({}), |inner, _| json!({"a": inner}));
    assert_400(vmm.try_request("PUT", "/mmds", nested), "recursion");
    assert_eq!((vmm.sandboxes().len(), sandbox.run("echo well").as_str()), (1, "well"));
}
