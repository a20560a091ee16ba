//! One file's part of a patch, in the format that `git apply` takes. It is always UTF-8.

use std::io::{self, Write};
use std::ops::Range;
use std::time::{Duration, Instant};

use miniz_oxide::deflate::compress_to_vec_zlib;
use similar::{Algorithm, DiffOp, DiffTag, capture_diff_slices_deadline, group_diff_ops};

// The modes that git knows.
pub const FILE: u32 = 0o100644;
pub const PROGRAM: u32 = 0o100755;
pub const LINK: u32 = 0o120000;

const CONTEXT_LINES: usize = 3;
/// After this long on one file, its hunks are right but no longer the shortest.
const EFFORT: Duration = Duration::from_secs(5);
/// A file of more lines goes as a binary one, since comparing them takes memory for each.
const MOST_LINES: usize = 1 << 20;
const BINARY_LINE_BYTES: usize = 52;
const BASE85: &[u8; 85] =
    b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz!#$%&()*+-;<=>?@^_`{|}~";

/// A file or a link, as git sees it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Blob {
    pub mode: u32,
    pub contents: Vec<u8>,
}

/// Writes what turns `old` into `new`, if anything. `None` is a file that is not there.
pub fn write(
    path: &[u8],
    old: Option<&Blob>,
    new: Option<&Blob>,
    out: &mut impl Write,
) -> io::Result<()> {
    if old == new {
        return Ok(());
    } else if old.zip(new).is_some_and(|(old, new)| (old.mode == LINK) != (new.mode == LINK)) {
        write(path, old, None, out)?;
        return write(path, None, new, out);
    }
    let old_name = quote("a/", path);
    let new_name = quote("b/", path);
    writeln!(out, "diff --git {old_name} {new_name}")?;
    let mut same_mode = String::new();
    match (old.map(|old| old.mode), new.map(|new| new.mode)) {
        (Some(old), Some(new)) if old == new => same_mode = format!(" {new:o}"),
        (Some(old), Some(new)) => writeln!(out, "old mode {old:o}\nnew mode {new:o}")?,
        (Some(old), None) => writeln!(out, "deleted file mode {old:o}")?,
        (None, new) => writeln!(out, "new file mode {:o}", new.unwrap_or(FILE))?,
    }
    let before = old.map_or(&[][..], |old| &old.contents);
    let after = new.map_or(&[][..], |new| &new.contents);
    if before == after {
        return Ok(());
    }
    writeln!(out, "index {}..{}{same_mode}", object_id(old), object_id(new))?;
    let Some((before, after)) = lines(before).zip(lines(after)) else {
        writeln!(out, "GIT binary patch")?;
        return write_literal(after, out).and_then(|()| write_literal(before, out));
    };
    writeln!(out, "--- {}", old.map_or("/dev/null", |_| &old_name))?;
    writeln!(out, "+++ {}", new.map_or("/dev/null", |_| &new_name))?;
    let deadline = Instant::now().checked_add(EFFORT);
    let edits = capture_diff_slices_deadline(Algorithm::Myers, &before, &after, deadline);
    let hunks = group_diff_ops(edits, CONTEXT_LINES);
    hunks.iter().try_for_each(|hunk| write_hunk(hunk, &before, &after, out))
}

/// Each with its end. `None` if it is not text.
fn lines(contents: &[u8]) -> Option<Vec<&str>> {
    let text = str::from_utf8(contents).ok().filter(|text| !text.contains('\0'))?;
    let lines: Vec<_> = text.split_inclusive('\n').take(MOST_LINES + 1).collect();
    (lines.len() <= MOST_LINES).then_some(lines)
}

fn write_hunk(hunk: &[DiffOp], old: &[&str], new: &[&str], out: &mut impl Write) -> io::Result<()> {
    let span = |range_of: fn(&DiffOp) -> Range<usize>| {
        let len: usize = hunk.iter().map(|edit| range_of(edit).len()).sum();
        let first = hunk.iter().map(range_of).find(|range| !range.is_empty());
        // With lines of context, only an empty file has none in a hunk.
        format!("{},{len}", first.map_or(0, |range| range.start + 1))
    };
    writeln!(out, "@@ -{} +{} @@", span(DiffOp::old_range), span(DiffOp::new_range))?;
    let mut write_lines = |sign: char, lines: &[&str]| {
        lines.iter().try_for_each(|line| match line.ends_with('\n') {
            true => write!(out, "{sign}{line}"),
            false => writeln!(out, "{sign}{line}\n\\ No newline at end of file"),
        })
    };
    for edit in hunk {
        if edit.tag() == DiffTag::Equal {
            write_lines(' ', &old[edit.old_range()])?;
        } else {
            write_lines('-', &old[edit.old_range()])?;
            write_lines('+', &new[edit.new_range()])?;
        }
    }
    Ok(())
}

/// The contents, compressed, in lines of base 85. A letter gives each line's length: `A` to `Z` are 1
/// to 26 bytes, and `a` to `z` are 27 to 52.
fn write_literal(contents: &[u8], out: &mut impl Write) -> io::Result<()> {
    writeln!(out, "literal {}", contents.len())?;
    for line in compress_to_vec_zlib(contents, 6).chunks(BINARY_LINE_BYTES) {
        let len = line.len() as u8;
        out.write_all(&[if len <= 26 { b'A' + len - 1 } else { b'a' + len - 27 }])?;
        for group in line.chunks(4) {
            let mut padded = [0; 4];
            padded[..group.len()].copy_from_slice(group);
            let number = u32::from_be_bytes(padded);
            let digit = |place| BASE85[(number / 85_u32.pow(place) % 85) as usize];
            out.write_all(&[4, 3, 2, 1, 0].map(digit))?;
        }
        writeln!(out)?;
    }
    writeln!(out)
}

fn object_id(blob: Option<&Blob>) -> String {
    let Some(Blob { contents, .. }) = blob else { return "0".repeat(40) };
    let mut hasher = sha1_smol::Sha1::from(format!("blob {}\0", contents.len()));
    hasher.update(contents);
    hasher.digest().to_string()
}

/// As a string of C, unless it is plain.
fn quote(prefix: &str, path: &[u8]) -> String {
    let is_plain = |byte: &u8| byte.is_ascii_graphic() && !b"\"\\".contains(byte);
    let escape = |byte: &u8| match is_plain(byte) || *byte == b' ' {
        true => char::from(*byte).to_string(),
        false => format!("\\{byte:03o}"),
    };
    let name: String = path.iter().map(escape).collect();
    if path.iter().all(is_plain) {
        format!("{prefix}{name}")
    } else {
        format!("\"{prefix}{name}\"")
    }
}

#[cfg(test)]
mod tests {
    use std::collections::{BTreeMap, BTreeSet};
    use std::ffi::OsStr;
    use std::fs::{self, Permissions};
    use std::os::unix::ffi::OsStrExt;
    use std::os::unix::fs::{PermissionsExt, symlink};
    use std::process::Command;

    use proptest::collection::{btree_map, vec};
    use proptest::prelude::*;
    use proptest::sample::select;
    use proptest::test_runner::RngSeed;
    use tempfile::TempDir;

    use super::*;

    type Tree = BTreeMap<&'static [u8], Blob>;

    fn tree() -> impl Strategy<Value = Tree> {
        let paths: [&[u8]; 6] = [b"a", b"a/b", b"c", b"d e/f", b"\"\\\t\n", b"\xff\xc3\xa9"];
        let text = vec(select(vec!["a\n", "b\n", "c\r\n", "\n", "é", "-- x\n", "\\ \n"]), 0..30);
        let text = text.prop_map(|lines| lines.concat().into_bytes());
        let contents = prop_oneof![3 => text, 1 => vec(any::<u8>(), 0..200)];
        let file = (select(vec![FILE, PROGRAM]), contents);
        let link = (Just(LINK), "[xy]".prop_map(String::into_bytes));
        let blob = prop_oneof![5 => file, 1 => link];
        let blob = blob.prop_map(|(mode, contents)| Blob { mode, contents });
        btree_map(select(paths.to_vec()), blob, 0..8).prop_map(|mut tree| {
            if tree.contains_key(&b"a/b"[..]) {
                tree.remove(&b"a"[..]);
            }
            tree
        })
    }

    fn on_disk(tree: &Tree) -> TempDir {
        let root = tempfile::tempdir().unwrap();
        for (path, Blob { mode, contents }) in tree {
            let path = root.path().join(OsStr::from_bytes(path));
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            if *mode == LINK {
                symlink(OsStr::from_bytes(contents), path).unwrap();
            } else {
                fs::write(&path, contents).unwrap();
                fs::set_permissions(&path, Permissions::from_mode(*mode)).unwrap();
            }
        }
        root
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 200, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default()
        })]

        #[test]
        fn git_applies_a_patch_and_gets_the_new_tree(old in tree(), new in tree()) {
            let mut patch = Vec::new();
            for path in old.keys().chain(new.keys()).collect::<BTreeSet<_>>() {
                write(path, old.get(path), new.get(path), &mut patch).unwrap();
            }
            let patch = String::from_utf8(patch).unwrap();
            let file = tempfile::NamedTempFile::new().unwrap();
            fs::write(&file, &patch).unwrap();
            let patched = on_disk(&old);
            let expected = on_disk(&new);
            let script = r#"git apply --allow-empty "$0" && git diff --no-index . "$1""#;
            let mut git = Command::new("sh");
            git.args(["-c", script]).arg(file.path()).arg(expected.path()).current_dir(&patched);
            let git = git.output().unwrap();
            prop_assert!(git.status.success(), "{patch}{git:?}");
        }
    }
}
