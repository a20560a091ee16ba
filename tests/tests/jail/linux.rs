//! Real guests, in jails.

use crate::support::*;

#[test]
fn two_tenants_running_python_share_most_of_their_guest_memory() {
    let builder = Vmm::linux();
    let golden = builder.folder().join("golden");
    let host = builder.path_flag("--golden", &golden).start();
    host.create();
    let _files = host.stop();

    let jails = [FIRST, SECOND].map(|tenant| {
        let jail = Jail::of(tenant).switch("--new-pid-ns").switch("--daemonize");
        jail.flag("--images", folders::home().unwrap().join("images"))
            .flag("--golden", &golden)
            .start()
    });
    let sandboxes = jails.each_ref().map(|jail| jail.create(json!({})));
    for (jail, sandbox) in jails.iter().zip(&sandboxes) {
        let sum = jail.run(sandbox, "python3 -c 'import numpy; print(numpy.arange(10).sum())'");
        assert_eq!(sum, "45");
    }
    assert_share_their_memory("Linux, after importing numpy", &jails);
}
