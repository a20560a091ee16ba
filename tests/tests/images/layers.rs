//! From layers to the tree on the disk.

use std::fs::{self, File, Permissions};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt, chown};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use sha2::{Digest, Sha256};

use crate::support::*;

/// `cap_dac_override` and `cap_fowner`, which make a newline.
pub const CAPABILITY: &[u8] = b"\x01\0\0\x02\n\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0";
/// Its owner may read and write, and the user 1000 read.
pub const ACL: &[u8] = b"\x02\0\0\0\x01\0\x06\0\xff\xff\xff\xff\x02\0\x04\0\xe8\x03\0\0\
    \x04\0\0\0\xff\xff\xff\xff\x10\0\x04\0\xff\xff\xff\xff\x20\0\0\0\xff\xff\xff\xff";

#[test]
fn h1_whiteouts_and_opaque_folders_hide_only_what_lower_layers_made() {
    let mut lower = Layer::new();
    for path in
        ["gone", "tree/a/b", "early/old", "late/old", "late/in/old", "again/old", "kept/old"]
    {
        lower = lower.file(path, "1");
    }
    let upper = Layer::new()
        .file(".wh.gone", "")
        .file(".wh.tree", "")
        .file("early/.wh..wh..opq", "")
        .file("early/new", "2")
        .file("late/in/new", "2")
        .file("late/.wh..wh..opq", "")
        .file("again/new", "2")
        .file(".wh.again", "")
        .file("mine", "2")
        .file(".wh.mine", "")
        .folder("kept", 0o700)
        .file("nowhere/.wh.nothing", "")
        .file(".wh..", "")
        .file(".wh..wh.plnk/1", "");
    let (disk, _user) = flatten(&[lower, upper, Layer::new().file("early/last", "3")]);
    let expected = "/again/ /again/new=2 /early/ /early/last=3 /early/new=2 /kept/ /kept/old=1 \
        /late/ /late/in/ /late/in/new=2 /mine=2";
    assert_eq!(disk.tree(), expected);
    assert_eq!(disk.entry("/kept").mode, 0o040_700);
}

#[test]
fn h1_a_whiteout_does_not_follow_a_link_of_its_own_layer() {
    let lower = Layer::new().file("lib/x", "1").file("usr/x", "2").file("usr/y", "3");
    let upper = Layer::new().symlink("lib", "usr").file("lib/.wh.x", "");
    let (disk, _user) = flatten(&[lower, upper, Layer::new().file("lib/.wh.y", "")]);
    let tree = disk.tree();
    assert!(tree.ends_with("/usr/ /usr/x=2"), "{tree}");
}

#[test]
fn h1_hard_links_cross_layers_and_a_new_name_replaces_whatever_had_it() {
    let lower = Layer::new()
        .file("shared", "1")
        .file("split", "1")
        .hard_link("twin", "split")
        .file("first", "1")
        .hard_link("survivor", "./first")
        .file("linked", "old")
        .file("pointed", "old")
        .file("was-folder/x", "1")
        .file("was-file", "1")
        .file("real/x", "1")
        .symlink("was-link", "real")
        .symlink("to-file", "real/x");
    let upper = Layer::new()
        .hard_link("later", "/shared")
        .hard_link("linked", "shared")
        .hard_link("shared", "shared")
        .file("split", "2")
        .file(".wh.first", "")
        .symlink("pointed", "shared")
        .file("was-folder", "2")
        .folder("was-file", 0o755)
        .folder("was-link", 0o755)
        .file("was-link/.wh..wh..opq", "")
        .file("to-file", "2");
    let (disk, _user) = flatten(&[lower, upper]);
    let expected = "/later=1 /linked=1 /pointed@ /real/ /real/x=1 /shared=1 /split=2 /survivor=1 \
        /to-file=2 /twin=1 /was-file/ /was-folder=2 /was-link/";
    assert_eq!(disk.tree(), expected);
    assert_eq!(
        ["/later", "/linked"].map(|path| disk.entry(path).inode),
        [disk.entry("/shared").inode; 2]
    );
    disk.assert_stat("/shared", &["Links: 3"]);
    disk.assert_stat("/twin", &["Links: 1"]);
}

#[test]
fn a_layer_cannot_write_outside_its_image() {
    let outside = tempfile::tempdir_in("/tmp").unwrap();
    let there = outside.path().to_str().unwrap();
    fs::write(outside.path().join("mine"), "the host's").unwrap();
    let lower = Layer::new()
        .symlink("absolute", there)
        .symlink("usr/relative", &format!("../../../../../..{there}"))
        .file(format!("../../../../../..{there}/a"), "1")
        .file(format!("{there}/b"), "2");
    let upper = Layer::new()
        .file("absolute/c", "3")
        .file("usr/relative/d", "4")
        .file("absolute/.wh.mine", "");
    let (disk, user) = flatten(&[lower, upper]);
    let inside = format!("{there}/ {there}/a=1 {there}/b=2 {there}/c=3 {there}/d=4");
    assert_eq!(disk.tree(), format!("/absolute@ /tmp/ {inside} /usr/ /usr/relative@"));

    let stealing =
        Layout::of(&[Layer::new().hard_link("x", &format!("{there}/mine"))], Value::Null);
    user.try_import(stealing.path(), "--name y").ends(1, "which is missing");
    assert_eq!(fs::read_dir(&outside).unwrap().count(), 1);
    assert_eq!(fs::read_to_string(outside.path().join("mine")).unwrap(), "the host's");
}

#[test]
fn h2_owners_modes_and_attributes_are_the_archives_with_no_root_and_under_umask_077() {
    const NOBODY: u32 = 65534;
    let device = |kind, path, major, minor| {
        let mut header = Layer::header(kind, path, 0o660, 0);
        header.set_device_major(major).and(header.set_device_minor(minor)).unwrap();
        header
    };
    let mut owned = Layer::header(b'0', "bin/su", 0o6755, 0);
    owned.set_uid(3_000_000);
    owned.set_gid(42);
    let large = noise(1, 3000);
    let layer = Layer::new()
        .folder("./", 0o751)
        .folder("tmp", 0o1777)
        .member(owned, b"")
        .pax(&[
            ("SCHILY.xattr.security.capability", CAPABILITY),
            ("uid", b"4000000000"),
            ("gid", b"7"),
        ])
        .with_mode("bin/ping", 0o755, "")
        .pax(&[
            ("SCHILY.xattr.user.large", &large),
            ("SCHILY.xattr.user.empty", b""),
            ("SCHILY.xattr.trusted.a", b"b"),
            ("SCHILY.xattr.com.apple.provenance", b"c"),
            ("SCHILY.xattr.system.posix_acl_access", ACL),
            ("mtime", b"4102444800.25"),
        ])
        .with_mode("labelled", 0o640, "")
        .with_mode("shadow", 0, "secret")
        .member(device(b'3', "dev/null", 1, 3), b"")
        .member(device(b'4', "dev/disk", 259, 70_000), b"")
        .member(Layer::header(b'6', "pipe", 0o600, 0), b"");
    let user = user();
    let layout = Layout::of(&[layer], Value::Null);

    // Another user may not be able to reach the checkout.
    filter(Command::new("cp").arg(binary("coppice")).arg(layout.path()), b"");
    filter(Command::new("chmod").args(["-R", "a+rX"]).arg(layout.path()), b"");
    let mut import = Command::new("sh");
    import.args(["-c", "umask 077 && exec ./coppice image import . --name x"]);
    import
        .current_dir(layout.path())
        .env("COPPICE_HOME", &user.home)
        .env("COPPICE_CACHE", &user.home);
    if rustix::process::geteuid().is_root() {
        fs::set_permissions(user.home.parent().unwrap(), Permissions::from_mode(0o755)).unwrap();
        chown(&user.home, Some(NOBODY), Some(NOBODY)).unwrap();
        import.uid(NOBODY).gid(NOBODY);
    }
    Ran::from(import.output().unwrap()).ends(0, "");

    let disk = user.disk("x");
    let file = disk.0.metadata().unwrap();
    assert!(file.uid() != 0 && file.mode() & 0o777 == 0o444);
    for (path, mode, owner) in [
        ("/.", 0o040_751, (0, 0)),
        ("/tmp", 0o041_777, (0, 0)),
        ("/bin", 0o040_755, (0, 0)),
        ("/bin/su", 0o106_755, (3_000_000, 42)),
        ("/bin/ping", 0o100_755, (4_000_000_000, 7)),
        ("/shadow", 0o100_000, (0, 0)),
        ("/dev/null", 0o020_660, (0, 0)),
        ("/dev/disk", 0o060_660, (0, 0)),
        ("/pipe", 0o010_600, (0, 0)),
    ] {
        let found = disk.entry(path);
        assert_eq!((found.mode, found.owner), (mode, owner), "{path}");
    }
    assert_eq!(disk.text("/shadow"), "secret");
    assert_eq!(disk.xattr("/bin/ping", "security.capability"), CAPABILITY);
    assert!(disk.xattr("/labelled", "user.large") == large);
    disk.assert_stat("/labelled", &["user.empty (0)", "trusted.a (1)", "system.posix_acl_access"]);
    disk.assert_stat("/labelled", &["mtime: 0xf4865700:3b9aca01 -- Fri Jan  1 00:00:00 2100"]);
    disk.assert_stat("/dev/null", &["number: 01:03"]);
    disk.assert_stat("/dev/disk", &["number: 259:70000"]);
}

#[test]
fn long_names_and_sparse_files_arrive_in_every_form_that_tar_writes() {
    let folder = tempfile::tempdir().unwrap();
    let long = format!("{}/{}", "d".repeat(200), "é".repeat(127));
    fs::create_dir(folder.path().join("d".repeat(200))).unwrap();
    fs::write(folder.path().join(&long), "long").unwrap();
    std::os::unix::fs::symlink(&long, folder.path().join("link")).unwrap();
    let sparse = File::create(folder.path().join("sparse")).unwrap();
    sparse.set_len(9_000_001).unwrap();
    (1..80).for_each(|piece| sparse.write_all_at(&noise(piece, 700), piece * 100_003).unwrap());
    let contents = fs::read(folder.path().join("sparse")).unwrap();

    for form in ["gnu", "pax --sparse-version=0.0", "pax --sparse-version=0.1", "pax"] {
        let flags = format!("--sparse --hole-detection=raw --format={form}");
        let layer = Layer::of_folder(folder.path(), &flags);
        assert!(layer.0.len() < 1 << 20, "this file system keeps no holes");
        let (disk, _user) = flatten(&[layer]);
        assert!(disk.read("/sparse") == contents, "{form}");
        assert_eq!(disk.text(&format!("/{long}")), "long");
        assert_eq!(disk.text("/link"), long);
    }
}

#[test]
fn wide_folders_and_fragmented_files_are_whole_and_removed_files_take_no_room() {
    let striped = [noise(1, 4096), vec![0; 4096]].concat().repeat(1500);
    let mut lower =
        Layer::new().file("removed", noise(2, 4096).repeat(5000)).file("striped", &striped);
    for number in 0..9000 {
        lower = lower.file(format!("wide/{}{number}", "x".repeat(number % 80)), "");
    }
    let upper = Layer::new().file(".wh.removed", "").file(b"odd \xff", "");
    let (disk, _user) = flatten(&[lower, upper]);
    assert!(disk.read("/striped") == striped);
    assert_eq!(disk.list("/wide").len(), 9002);
    assert_eq!(disk.entry("/odd \u{fffd}").mode, 0o100_644);
    let file = disk.0.metadata().unwrap();
    assert_eq!(file.len(), 256 << 20);
    assert!(file.blocks() * 512 < 12 << 20, "{file:?}");
}

#[test]
fn a_layer_that_makes_no_sense_is_refused_by_name_and_leaves_nothing() {
    let whole = Layer::new().file("cut", noise(1, 5000));
    let user = user();
    for (layer, cause) in [
        (Layer(whole.0[..2000].into()), r#""cut": cannot read its contents"#),
        (Layer(noise(2, 2000)), "not a tar archive"),
        (Layer::new().symlink("a", "a").file("a/b", ""), "loop of symbolic links"),
        (Layer::new().file("a", "").file("a/b", ""), r#""a" is not a folder"#),
        (Layer::new().folder("a", 0o755).hard_link("b", "a"), "missing or a folder"),
        (Layer::new().file("/", "").symlink(".", "x"), "the root must be a folder"),
        (Layer::new().pax(&[("path", &[b'x'; 256])]).file("a", ""), "over 255 bytes"),
        (Layer::new().pax(&[("uid", b"4294967296")]).file("a", ""), "uid is too large"),
        (Layer::new().pax(&[("SCHILY.xattr.user.a", &[1; 5000])]).file("a", ""), "do not fit"),
        (Layer::new().member(Layer::header(b'x', "a", 0, 1 << 40), b""), "header is over 1 MiB"),
        (Layer::new().member(Layer::header(b'0', "a", 0, 1 << 62), b""), "16 TiB"),
    ] {
        user.try_import(Layout::of(&[layer], Value::Null).path(), "--name x").ends(1, cause);
    }
    assert_eq!(user.files(), [""; 0]);
}

#[test]
#[ignore = "it writes 10 GiB"]
fn h3_every_file_of_an_image_over_4_gib_has_its_hash() {
    let layout = Layout::empty();
    let path = layout.path().join("layer");
    let mut file = BufWriter::new(File::create(&path).unwrap());
    let mut whole = Sha256::new();
    let mut write = |bytes: &[u8]| {
        file.write_all(bytes).unwrap();
        whole.update(bytes);
    };
    let mut chunk = noise(1, 1 << 20);
    let mut hashes = Vec::new();
    let mut stamp = 0u64;
    for (name, mebibytes) in [("before", 130), ("huge", 4200), ("after", 3)] {
        write(Layer::header(b'0', name, 0o644, mebibytes << 20).as_bytes());
        let mut hash = Sha256::new();
        for _ in 0..mebibytes {
            for block in chunk.chunks_mut(4096) {
                stamp += 1;
                block[..8].copy_from_slice(&stamp.to_le_bytes());
            }
            write(&chunk);
            hash.update(&chunk);
        }
        hashes.push((name, hash.finalize()));
    }
    // Enough for more groups than one block of descriptors has.
    for number in 0..1_100_000 {
        write(Layer::header(b'0', format!("{}/{number}", number / 1000), 0o644, 0).as_bytes());
    }
    let size = file.into_inner().unwrap().metadata().unwrap().len();
    let digest = format!("sha256:{:x}", whole.finalize());
    fs::rename(path, layout.blob_path(&digest)).unwrap();
    let config = layout.blob(CONFIG, json!({"rootfs": {"diff_ids": [digest]}}).to_string());
    let layers = json!([{"mediaType": TAR, "digest": digest, "size": size}]);
    layout.list(&[layout.document(MANIFEST, json!({"config": config, "layers": layers}))]);

    let user = user();
    user.try_import(layout.path(), "--name x").ends(0, "unpacking layers");
    let disk = user.disk("x");
    assert!(
        number(&user.description("x")["disk_mib"])
            >= (disk.0.metadata().unwrap().len() >> 20) + 4096
    );
    assert_eq!(disk.list("/1099").len(), 1002);
    for (name, expected) in hashes {
        let mut cat = disk.debugfs(&format!("cat /{name}")).stdout(Stdio::piped()).spawn().unwrap();
        let mut hash = Sha256::new();
        io::copy(cat.stdout.as_mut().unwrap(), &mut hash).unwrap();
        assert!(cat.wait().unwrap().success() && hash.finalize() == expected, "{name}");
    }
}
