//! The files that describe images, and the settings that a sandbox puts over them.

use crate::support::*;

#[test]
fn an_image_with_no_kernel_has_the_defaults_and_a_broken_one_is_listed_with_its_fault() {
    let warm = json!([{"argv": ["nonsense"], "optional": true}, ["dirty", "1", "1", "7"]]);
    let vmm = Vmm::probe()
        .image("thin", json!({"memory_mib": 32, "source": "here", "warm": warm, "env": null}))
        .image("wrong", json!({"warm": [{"argv": ["true"], "optinal": true}]}))
        .start();
    assert_eq!(ask(&vmm.create_with(json!({"image": "thin"})), "state"), 7);
    let listed = vmm.get("/v1/images");
    let [default, thin, wrong] = listed["images"].as_array().unwrap().as_slice() else {
        panic!("{listed}")
    };
    assert_eq!((&default["name"], &default["error"]), (&json!("default"), &Value::Null));
    assert_eq!((&thin["memory_mib"], &thin["source"]), (&json!(32), &json!("here")));
    assert!(text(&wrong["error"]).contains("argv, optional and background"), "{wrong}");
}

#[test]
fn a_setting_that_would_break_every_call_is_refused_at_once() {
    let vmm = with_drive().image("bare", json!({"vcpus": 1})).start();
    for (body, cause) in [
        (json!({"env": {"A=B": "c"}}), "cannot name"),
        (json!({"env": {"A": "b\0"}}), "NUL"),
        (json!({"env": {"A": "b".repeat(200 << 10)}}), "128 KiB"),
        (json!({"disk_mib": 0}), "can only grow"),
        (json!({"disk_mib": u64::MAX}), "can only grow"),
        (json!({"image": "bare", "disk_mib": 100}), "no root disk"),
        (json!({"snapshot": "any", "disk_mib": 100}), "only with an image"),
    ] {
        assert_refused(vmm.try_create(body), "bad_request", cause);
    }
}
