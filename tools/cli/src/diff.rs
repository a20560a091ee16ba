//! `diff`: the files that differ between two snapshots.
//!
//! The host never reads a guest's file system. A throwaway sandbox of each snapshot lists its own.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, ensure};
use coppice_client::Client;
use serde_json::json;

use crate::output::{Output, escape, set_bytes, with_progress};
use crate::throwaway::Throwaways;
use crate::{call, monitor};

/// What init says of one path.
#[derive(Debug, PartialEq)]
struct Entry<'a> {
    mode_and_owner: [&'a [u8]; 3],
    size: &'a [u8],
    /// `h` and a hash if it changed since boot, `t` and its ctime if not, `-` for a directory.
    stamp: &'a [u8],
}

type Listing<'a> = BTreeMap<&'a [u8], Entry<'a>>;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Change {
    Added,
    Deleted,
    Modified,
}

impl Change {
    fn letter_and_word(self) -> (char, &'static str) {
        match self {
            Self::Added => ('A', "added"),
            Self::Deleted => ('D', "deleted"),
            Self::Modified => ('M', "modified"),
        }
    }
}

pub fn run(out: Output, from: &str, to: &str) -> Result<()> {
    let mut client = monitor::connect()?;
    let mut throwaways = Throwaways::new(&client)?;
    let mut open =
        |snapshot| throwaways.create(json!({"snapshot": snapshot, "labels": {"coppice": "diff"}}));
    let sides = [(from, open(from)?), (to, open(to)?)];
    let mut ask_both = |verb, input: Option<&[u8]>| {
        let [old, new] = sides.each_ref().map(|(snapshot, id)| {
            with_progress("reading files", || ask_init(&mut client, id, verb, input))
                .with_context(|| format!("cannot {verb} the files of {snapshot}"))
        });
        anyhow::Ok((old?, new?))
    };

    let (old, new) = ask_both("list", None)?;
    let (mut changes, unsettled) = compare(&parse_listing(&old)?, &parse_listing(&new)?);
    if !unsettled.is_empty() {
        let input: Vec<u8> =
            unsettled.iter().flat_map(|path| [path, &b"\0"[..]].concat()).collect();
        let (old, new) = ask_both("hash", Some(&input))?;
        let (old, new) = (parse_hashes(&old)?, parse_hashes(&new)?);
        for path in unsettled {
            let hashes = old.get(path).zip(new.get(path));
            let (old, new) = hashes.with_context(|| format!("cannot hash {}", escape(path)))?;
            if old != new {
                changes.insert(path, Change::Modified);
            }
        }
    }
    drop(throwaways);

    let (mut objects, mut lines) = (Vec::new(), Vec::new());
    for (path, change) in changes {
        let (letter, word) = change.letter_and_word();
        let mut object = json!({"change": word});
        set_bytes(&mut object, "path", path);
        objects.push(object);
        lines.push(format!("{letter} {}", escape(path)));
    }
    out.result(&json!({"changes": objects}), lines)
}

fn ask_init(client: &mut Client, id: &str, verb: &str, input: Option<&[u8]>) -> Result<Vec<u8>> {
    // The image's own user may not see every file, and its folder may be gone.
    let body = json!({"argv": ["/proc/1/exe", "files", verb], "user": "0", "cwd": "/"});
    let ended = call::call(client, id, body, input)?;
    ensure!(ended.reply["truncated"] != true, "there are too many for one call's output");
    let status = &ended.reply["exit_code"];
    let stderr = escape(ended.stderr[..ended.stderr.len().min(1000)].trim_ascii());
    let cause = ended.reply["guest_failure"].as_str().unwrap_or(&stderr);
    ensure!(status == 0, "init exited with {status}: {cause}");
    Ok(ended.stdout)
}

/// Returns the changes that the listings prove, and the paths that only hashes can settle.
fn compare<'a>(
    old: &Listing<'a>,
    new: &Listing<'a>,
) -> (BTreeMap<&'a [u8], Change>, Vec<&'a [u8]>) {
    let (mut changes, mut unsettled) = (BTreeMap::new(), Vec::new());
    for &path in old.keys().chain(new.keys()).collect::<BTreeSet<_>>() {
        let change = match (old.get(path), new.get(path)) {
            (None, _) => Change::Added,
            (_, None) => Change::Deleted,
            (Some(old), Some(new)) if old.mode_and_owner != new.mode_and_owner => Change::Modified,
            // A directory's size says only how many entries it once had.
            (Some(old), Some(new)) if old == new || new.stamp == b"-" => continue,
            (Some(old), Some(new)) => {
                let hashed = old.stamp.starts_with(b"h") && new.stamp.starts_with(b"h");
                if old.size == new.size && !hashed {
                    unsettled.push(path);
                    continue;
                }
                Change::Modified
            }
        };
        changes.insert(path, change);
    }
    (changes, unsettled)
}

fn parse_listing(bytes: &[u8]) -> Result<Listing<'_>> {
    let entry = |[mode, uid, gid, size, stamp, path]: [_; 6]| {
        (path, Entry { mode_and_owner: [mode, uid, gid], size, stamp })
    };
    records(bytes).map(|record| record.map(entry)).collect()
}

fn parse_hashes(bytes: &[u8]) -> Result<BTreeMap<&[u8], &[u8]>> {
    records(bytes).map(|record| record.map(|[hash, path]| (path, hash))).collect()
}

/// Splits NUL-terminated records into `N` fields, of which only the last may hold spaces.
fn records<const N: usize>(bytes: &[u8]) -> impl Iterator<Item = Result<[&[u8]; N]>> {
    bytes.split_inclusive(|&byte| byte == 0).map(|record| {
        let record =
            record.strip_suffix(b"\0").context("the guest's list of files is cut short")?;
        let fields: Vec<_> = record.splitn(N, |&byte| byte == b' ').collect();
        fields.try_into().ok().context("the guest's list of files has a malformed record")
    })
}

#[cfg(test)]
mod tests {
    use proptest::collection::{btree_set, vec};
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn only_files_whose_stamps_leave_doubt_are_hashed() {
        let old = b"40755 0 0 4096 - /dir\x00100644 0 0 1 t1 /same\x00100644 0 0 1 t1 /gone\0\
            100644 0 0 1 t1 /touched\x00100644 0 0 1 t1 /grown\x00100644 0 0 1 haa /edited\0\
            100644 0 0 1 t1 /owned\0";
        let new = b"40755 0 0 8192 - /dir\x00100644 0 0 1 t1 /same\x00100644 0 0 1 haa /a b\0\
            100644 0 0 1 haa /touched\x00100644 0 0 2 haa /grown\x00100644 0 0 1 hbb /edited\0\
            100644 7 0 1 t1 /owned\0";
        let (changes, unsettled) =
            compare(&parse_listing(old).unwrap(), &parse_listing(new).unwrap());
        let changes: Vec<_> = changes
            .iter()
            .map(|(path, change)| format!("{} {}", change.letter_and_word().0, escape(path)))
            .collect();
        assert_eq!(changes, ["A /a b", "M /edited", "D /gone", "M /grown", "M /owned"]);
        assert_eq!(unsettled, [b"/touched"]);
    }

    #[test]
    fn a_damaged_listing_is_an_error() {
        assert!(parse_listing(b"100644 0 0 1 t1 /cut").is_err());
        assert!(parse_listing(b"100644 0 0\0").is_err());
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn any_file_names_survive_the_listing(paths in btree_set(vec(1..=255u8, 1..20), 0..8)) {
            let record = |path: &Vec<u8>| [&b"100644 0 0 1 t1 "[..], path, b"\0"].concat();
            let bytes: Vec<u8> = paths.iter().flat_map(record).collect();
            prop_assert!(parse_listing(&bytes).unwrap().into_keys().eq(paths.iter().map(Vec::as_slice)));
        }
    }
}
