//! Excludes, `.gitignore` and mirrors.

#![allow(clippy::unwrap_used, reason = "all of this is tests")]

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::process::Command;

use coppice_archive::{Destination, Trust, pack, unpack};
use coppice_protocol::Selection;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tempfile::TempDir;

/// Each word is the path of an empty file. One that another is in the way of is left out.
fn tree(paths: &str) -> TempDir {
    let root = tempfile::tempdir().unwrap();
    for path in paths.split_whitespace().map(|path| root.path().join(path)) {
        let _ = fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(path, ""));
    }
    root
}

fn files(root: &Path) -> BTreeSet<String> {
    let find = Command::new("find").arg(root).args(["-type", "f", "-printf", "%P\n"]).output();
    String::from_utf8(find.unwrap().stdout).unwrap().lines().map(Into::into).collect()
}

fn words(text: &str) -> BTreeSet<String> {
    text.split_whitespace().map(Into::into).collect()
}

fn packed(source: &Path, selection: &Selection) -> Vec<u8> {
    let mut archive = Vec::new();
    pack(source, selection, &mut archive).unwrap();
    archive
}

fn put(archive: &[u8], folder: &Path, selection: &Selection) -> anyhow::Result<()> {
    let destination = Destination { folder, name: Some(".".as_ref()), trust: Trust::Foreign };
    unpack(archive, destination, selection)?.finish()
}

#[test]
fn a_gitignore_as_people_save_it_applies_everywhere_but_in_the_repositorys_own_folder() {
    let source = tree("a.log keep.log logs/x .git/logs/HEAD .env src/.env");
    fs::write(
        source.path().join(".gitignore"),
        "\u{feff}*.log\r\n\r\n!keep.log\r\nlogs\r\n/.*\r\n",
    )
    .unwrap();
    let selection = Selection { gitignore: true, ..Selection::default() };
    let out = tempfile::tempdir().unwrap();
    let missing = out.path().join("not/yet");
    put(&packed(source.path(), &selection), &missing, &selection).unwrap();
    assert_eq!(files(&missing), words("keep.log .git/logs/HEAD src/.env"));
}

#[test]
fn what_is_excluded_does_not_arrive_even_if_it_is_sent() {
    let archive = packed(tree("a .git/hooks/pre-commit b/c d/b/c").path(), &Selection::default());
    let selection = Selection { exclude: vec![".git".into(), "./b".into()], ..Default::default() };
    let out = tempfile::tempdir().unwrap();
    put(&archive, out.path(), &selection).unwrap();
    assert_eq!(files(out.path()), words("a d/b/c"));
}

#[test]
fn a_mirror_deletes_what_the_source_lacks_and_spares_what_is_left_out() {
    let source = tree("same was-folder was-file/new .git/HEAD");
    fs::write(source.path().join(".gitignore"), "*.o").unwrap();
    let out = tree("same gone old/gone old/a.o was-folder/gone was-file mine/x .git/refs/mine");
    let selection = Selection { exclude: vec!["mine".into()], gitignore: true, mirror: true };
    put(&packed(source.path(), &selection), out.path(), &selection).unwrap();
    let left = "same was-folder was-file/new .gitignore .git/HEAD .git/refs/mine old/a.o mine/x";
    assert_eq!(files(out.path()), words(left));
}

#[test]
fn a_mirror_of_an_archive_that_is_cut_short_deletes_nothing() {
    let selection = Selection { mirror: true, ..Selection::default() };
    let archive = packed(tree("a b").path(), &selection);
    for len in (0..archive.len()).step_by(512) {
        let out = tree("a b c");
        assert!(put(&archive[..len], out.path(), &selection).is_err());
        assert_eq!(files(out.path()), words("a b c"));
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1), cases: 100, failure_persistence: None, ..Default::default()
    })]

    #[test]
    fn a_copy_leaves_out_what_git_ignores(
        paths in vec("([ab]/){0,2}[abc](\\.o)?", 1..12),
        top in vec(r"!?/?(\*\*/)?([ab*]/)?(a|b|c|\*\.o|\*)/?", 0..4),
        nested in vec(r"!?/?(a|b|c|\*\.o)/?", 0..3),
    ) {
        let source = tree(&format!("a/.gitignore {}", paths.join(" ")));
        fs::write(source.path().join(".gitignore"), top.join("\n")).unwrap();
        fs::write(source.path().join("a/.gitignore"), nested.join("\n")).unwrap();
        let selection = Selection { gitignore: true, ..Selection::default() };
        let out = tempfile::tempdir().unwrap();
        put(&packed(source.path(), &selection), out.path(), &selection).unwrap();

        let script = "git init -q && git ls-files --others --exclude-per-directory=.gitignore";
        let git = Command::new("sh").args(["-c", script]).current_dir(&source).output().unwrap();
        prop_assert!(git.status.success());
        prop_assert_eq!(files(out.path()), words(str::from_utf8(&git.stdout).unwrap()));
    }
}
