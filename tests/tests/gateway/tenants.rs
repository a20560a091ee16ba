//! Each tenant's own monitor, and its quotas.

use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};

use crate::support::*;

fn user_of_monitor(client: &mut Client, gateway: &Gateway, tenant: &str) -> u32 {
    let id = create(client, json!({"name": "box"}));
    run(client, &id, "dirty 1 1 7");
    let jail = gateway.user.home.join(format!("tenants/{tenant}/coppice-vmm/{tenant}"));
    let pid = fs::read_to_string(jail.join("pid")).unwrap();
    let root = fs::metadata(format!("/proc/{pid}/root")).unwrap();
    assert_eq!(root.ino(), jail.join("root").metadata().unwrap().ino());
    root.uid()
}

#[test]
fn as_root_each_tenant_is_jailed_as_a_user_of_its_own_and_keeps_its_sandboxes() {
    let gateway = Gateway::start();
    let keys = ["one", "two"].map(|tenant| gateway.key(tenant));
    let [mut one, mut two] = keys.each_ref().map(|key| gateway.client(key));
    let users =
        [user_of_monitor(&mut one, &gateway, "one"), user_of_monitor(&mut two, &gateway, "two")];
    assert!(users[0] != users[1] && !users.contains(&0), "{users:?}");

    // As a monitor that has been taken over could.
    let socket = |tenant| {
        gateway.user.home.join(format!("tenants/{tenant}/coppice-vmm/{tenant}/root/api.sock"))
    };
    run(&mut two, "box", "dirty 1 1 8");
    fs::remove_file(socket("one")).unwrap();
    symlink(socket("two"), socket("one")).unwrap();
    // This uses up the gateway's idle connection, so that the next request makes a new one.
    drop(occupy(&gateway, &keys[0], "box"));
    assert!(run(&mut one, "box", "state").starts_with("7 "));

    gateway.user.run("down");
    assert!(run(&mut two, "box", "state").starts_with("8 "));
    assert!(run(&mut one, "box", "state").starts_with("7 "));
}

#[test]
fn a_jailed_tenant_is_backed_up_from_the_host_to_a_path_in_its_jail() {
    let gateway = Gateway::start();
    let mut client = gateway.client(&gateway.key("acme"));
    user_of_monitor(&mut client, &gateway, "acme");
    let tenant = gateway.user.home.join("tenants/acme");
    let operator = User::new("operator").with("COPPICE_SOCKET", tenant.join("api.sock"));
    operator.run("checkpoint box --name kept");
    operator.run("backup /monday");
    let snapshots = tenant.join("coppice-vmm/acme/root/monday/snapshots");
    assert_ne!(fs::read_dir(snapshots).unwrap().count(), 0);
}

#[test]
fn a_tenant_that_began_without_a_jail_goes_on_without() {
    let gateway = Gateway::start();
    let home = gateway.user.home.join("tenants/acme");
    fs::create_dir_all(&home).unwrap();
    symlink("../../images", home.join("images")).unwrap();
    let mut client = gateway.client(&gateway.key("acme"));
    create(&mut client, json!({"name": "box"}));
    run(&mut client, "box", "dirty 1 1 7");
    assert_eq!(gateway.user.json("ls")["sandboxes"], json!([]));

    gateway.user.run("down");
    assert_eq!(fs::read_dir(home.join("store/sandboxes")).unwrap().count(), 1);
    assert!(run(&mut client, "box", "state").starts_with("7 "));
}

#[test]
fn a_tenant_at_its_quota_or_its_rate_limit_holds_up_no_other() {
    let config = "[tenants.small]\nmax_sandboxes = 1\nmax_requests = 2\n[tenants.slow]\nrequests_per_second = 1";
    let gateway = Gateway::with_config(config);
    let key = gateway.key("small");
    let mut small = gateway.client(&key);
    create(&mut small, json!({"name": "box"}));
    assert_refused(small.post("/v1/sandboxes", &json!({})), "over_budget", "1 sandboxes");
    let _call = occupy(&gateway, &key, "box");
    let _lease = coppice_client::Lease::take(gateway.endpoint(&key)).unwrap();
    assert_refused(small.get("/v1/images"), "over_budget", "2 requests under way");

    let mut slow = gateway.client(&gateway.key("slow"));
    let refusal = eventually(|| slow.get("/v1/images").err().ok_or("it is served".into()));
    assert_refused::<()>(Err(refusal), "over_budget", "1 requests a second");

    let mut other = gateway.client(&gateway.key("default"));
    for _ in 0..3 {
        create(&mut other, json!({}));
    }
}
