//! `image build` with a Dockerfile, in real Linux.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;
use std::process::Command;

use tempfile::TempDir;

use crate::linux::TURN;
use crate::support::*;

const APPLETS: &str =
    "cat chmod chown cp env grep httpd id ln ls mkdir mv rm sed sh sleep sort tar touch wget";

/// Busybox, with a user `app`.
pub fn base() -> Layout {
    let layer = Layer::new()
        .file("etc/passwd", "root:x:0:0::/root:/bin/sh\napp:x:1000:1000::/home/app:/bin/sh\n")
        .file("etc/group", "root:x:0:\napp:x:1000:\nstaff:x:50:\n")
        .folder("root", 0o700)
        .folder("tmp", 0o1777)
        .with_mode("bin/busybox", 0o755, program("busybox"));
    let link = |layer: Layer, name| layer.symlink(&format!("bin/{name}"), "busybox");
    let settings = json!({"Env": ["PATH=/bin", "BASE=1"], "Cmd": ["sh"]});
    let layers = [APPLETS.split(' ').fold(layer, link)];
    let mut config = config(&layers, settings);
    // Buildah needs it.
    config["history"] = json!([{"created": "2020-01-01T00:00:00Z"}]);
    let layout = Layout::empty();
    layout.list(&[layout.image(&layers, &config)]);
    layout
}

/// One who has that as the image `base`.
pub fn user_with(base: &Layout) -> User {
    let user = User::with_linux();
    user.try_import(base.path(), "--name base --memory 128M --disk 256M").ends(0, "");
    user
}

/// A small project.
pub fn context() -> TempDir {
    let context = tempfile::tempdir().unwrap();
    for (path, mode, text) in [
        (".dockerignore", 0o644, ".env\n**/*.log\n!src/kept.log\nDockerfile\n"),
        (".env", 0o600, "KEY=secret\n"),
        ("requirements.txt", 0o644, "b\na\n"),
        ("run tests.sh", 0o750, "#!/bin/sh\necho passed\n"),
        ("src/main.py", 0o644, "print(1)\n"),
        ("src/debug.log", 0o644, "noise\n"),
        ("src/kept.log", 0o640, "kept\n"),
        ("src/lib/util.py", 0o444, "pass\n"),
    ] {
        let path = context.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, text).unwrap();
        fs::set_permissions(path, fs::Permissions::from_mode(mode)).unwrap();
    }
    symlink("main.py", context.path().join("src/link")).unwrap();
    let mut tar = Command::new("tar");
    tar.args(["czf", "data.tgz", "--owner=7", "--group=8", "--numeric-owner", "src"]);
    filter(tar.current_dir(&context), b"");
    context
}

pub fn build(user: &User, context: &Path, dockerfile: &str, flags: &str) -> Ran {
    fs::write(context.join("Dockerfile"), dockerfile).unwrap();
    user.try_with(&format!("image build built {flags}"), &[context.to_str().unwrap()])
}

const SERVER: &str = r#"
FROM base AS pages
ARG GREETING
COPY --chown=app <<END /out/index.html
$GREETING
END
RUN --mount=type=bind,source=requirements.txt,target=/in/list <<END
#!/bin/sh -e
sort /in/list >/out/sorted
! touch /in/list
ln /out/sorted /out/twin && chown -R app /run
sleep 9999 &
END

FROM base
WORKDIR /srv
COPY --from=pages /out .
COPY . project
RUN --mount=type=cache,target=/var/cache/x,uid=1000 echo once >>/var/cache/x/runs && mkdir /run/www
USER app
ENTRYPOINT ["httpd", "-f"]
CMD ["-p", "8000"]
"#;

#[test]
fn a_dockerfile_builds_a_server_and_a_changed_last_line_reruns_only_that() {
    let _turn = TURN.lock();
    let user = user_with(&base());
    let context = context();
    let with = |last: &str, flags: &str| {
        let text = format!("{SERVER}RUN --mount=type=cache,target=/var/cache/x,uid=1000 {last}");
        build(&user, context.path(), &text, &format!("--build-arg GREETING=hello {flags}"))
    };
    with("exit 3", "").ends(1, "line 23: RUN").ends(1, "status 3");

    let built = with("touch /var/cache/x/own && cp /var/cache/x/runs /tmp", "--serve");
    let is_performed = |line: &&str| line.contains("line ") && !line.ends_with("(cached)");
    assert_eq!(built.ends(0, "").stderr.lines().filter(is_performed).count(), 1, "{built:?}");
    let disk = user.disk("built");
    assert_eq!(disk.text("/srv/sorted"), "a\nb\n");
    assert_eq!(disk.text("/tmp/runs"), "once\n");
    assert_eq!(disk.entry("/tmp/runs").owner, (1000, 1000));
    assert_eq!(disk.entry("/srv/index.html").owner, (1000, 1000));
    assert_eq!(disk.entry("/srv/twin").inode, disk.entry("/srv/sorted").inode);
    let has = |folder, name| disk.list(folder).iter().any(|entry| entry.name == name);
    assert!(has("/srv/project/src", "kept.log") && !has("/srv/project/src", "debug.log"));
    assert!(!has("/srv/project", ".env") && !has("", "var") && !has("", ".coppice-build"));

    let check = "ls -d /run/www; until wget -qO- localhost:8000; do sleep 0.1; done";
    let served = user.try_with("run --image built -- sh -c", &[check]);
    assert_eq!(served.ends(0, "").stdout, "/run/www\nhello\n");
    // With no command it runs the image's, which finds its port taken.
    user.try_run("run --image built").ends(1, "httpd: bind");

    user.run("image rm built base");
    user.run("image prune");
    assert_eq!((user.files(), &user.json("tree")["snapshots"]), (vec![], &json!([])));
}

#[test]
#[ignore = "takes minutes in the lab"]
fn an_image_from_scratch_has_only_what_is_copied_and_no_cache_reruns_every_step() {
    let _turn = TURN.lock();
    let user = user_with(&base());
    let context = context();
    let text = "FROM scratch\nCOPY --from=base /bin/busybox /echo\nCMD [\"/echo\", \"alone\"]";
    build(&user, context.path(), text, "--memory 128M").ends(0, "");
    assert_eq!(user.run("run --image built"), "alone");
    user.try_run("run --image built -- sh").ends(127, "not found");
    build(&user, context.path(), text, "--memory 128M").ends(0, "(cached)");
    let again = build(&user, context.path(), text, "--memory 128M --no-cache");
    assert!(!again.ends(0, "").stderr.contains("(cached)"), "{again:?}");
}
