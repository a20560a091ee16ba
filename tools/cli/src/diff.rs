//! `diff`: the files that differ between two snapshots.
//!
//! The host never reads a guest's file system. A throwaway sandbox of each snapshot lists its own.

mod listing;

use std::cmp::Ordering;
use std::collections::BTreeMap;
use std::io::BufRead;

use anyhow::{Context, Result, ensure};
use coppice_api::CreateRequest;
use coppice_client::Client;
use serde_json::json;

use crate::monitor;
use crate::output::{Output, escape, set_bytes, with_progress};
use crate::throwaway::Throwaways;
use listing::{Entry, Listing};

/// The most that the paths of the changes may take. A guest can invent any number.
const MAX_CHANGES_BYTES: usize = 1 << 30;

/// What two listings say.
#[derive(Default)]
struct Comparison {
    changes: BTreeMap<Vec<u8>, Change>,
    /// The paths that only hashes can settle.
    unsettled: Vec<Vec<u8>>,
}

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
    let mut throwaways = Throwaways::new(&client, "diff")?;
    let mut open = |snapshot: &str| {
        let snapshot = Some(snapshot.into());
        let request = CreateRequest { snapshot, frozen: Some(true), ..CreateRequest::default() };
        throwaways.create(request).map(|sandbox| sandbox.id.to_string())
    };
    let old_id = open(from)?;
    let new_id = open(to)?;
    let list = |snapshot, id| {
        let listed = || Listing::fetch(Client::connect(client.socket())?, id);
        with_progress("reading files", listed)
            .with_context(|| format!("cannot list the files of {snapshot}"))
    };
    let Comparison { mut changes, unsettled } = compare(list(from, &old_id)?, list(to, &new_id)?)?;
    let mut hash = |snapshot, id| {
        with_progress("reading files", || listing::hashes(&mut client, id, &unsettled))
            .with_context(|| format!("cannot hash the files of {snapshot}"))
    };
    let hashes = hash(from, &old_id)?.into_iter().zip(hash(to, &new_id)?);
    let modified = unsettled.into_iter().zip(hashes).filter(|(_, (old, new))| old != new);
    changes.extend(modified.map(|(path, _)| (path, Change::Modified)));
    drop(throwaways);

    let object = |(path, change): (&Vec<u8>, &Change)| {
        let mut object = json!({"change": change.letter_and_word().1});
        set_bytes(&mut object, "path", path);
        object
    };
    let objects: Vec<_> = changes.iter().filter(|_| out.json).map(object).collect();
    let lines = changes
        .iter()
        .map(|(path, change)| format!("{} {}", change.letter_and_word().0, escape(path)));
    out.result(&json!({"changes": objects}), lines)
}

/// Goes through both at once, so that only the changes are held in memory.
fn compare(mut old: Listing<impl BufRead>, mut new: Listing<impl BufRead>) -> Result<Comparison> {
    let mut comparison = Comparison::default();
    let mut bytes = 0;
    loop {
        let order = match (old.peek(), new.peek()) {
            (None, None) => return Ok(comparison),
            (Some(_), None) => Ordering::Less,
            (None, Some(_)) => Ordering::Greater,
            (Some(old), Some(new)) => old.order(new),
        };
        let (path, change) = match (old.take_if(order.is_le())?, new.take_if(order.is_ge())?) {
            (Some(old), Some(new)) if old == new => continue,
            (Some(old), Some(new)) => {
                let change = judge(&old, &new);
                (new.path, change)
            }
            (Some(old), None) => (old.path, Some(Change::Deleted)),
            (None, Some(new)) => (new.path, Some(Change::Added)),
            (None, None) => return Ok(comparison),
        };
        bytes += path.len() + size_of::<(Vec<u8>, Change)>();
        ensure!(bytes <= MAX_CHANGES_BYTES, "the paths of the changes come to over 1 GiB");
        match change {
            Some(change) => drop(comparison.changes.insert(path, change)),
            None => comparison.unsettled.push(path),
        }
    }
}

/// For two entries of one path that are unlike. `None` if their contents may still be the same.
fn judge(old: &Entry, new: &Entry) -> Option<Change> {
    let is_hashed = old.stamp.starts_with(b"h") && new.stamp.starts_with(b"h");
    (is_hashed || old.attributes != new.attributes).then_some(Change::Modified)
}

#[cfg(test)]
mod tests {
    use proptest::collection::{btree_set, vec};
    use proptest::prelude::*;

    use super::*;

    /// Each record ends with `|`.
    fn listing(text: &str) -> Listing<impl BufRead> {
        Listing::new(std::io::Cursor::new(text.replace('|', "\0"))).unwrap()
    }

    #[test]
    fn only_files_whose_stamps_leave_doubt_are_hashed() {
        let old = "40755 0 0 0 - /dir|100644 0 0 1 haa /edited|100644 0 0 1 t1 /gone|\
            100644 0 0 1 t1 /grown|100644 0 0 1 t1 /owned|100644 0 0 1 t1 /same|\
            100644 0 0 1 t1 /touched|";
        let new = "100644 0 0 1 haa /a b|40755 0 0 0 - /dir|100644 0 0 1 hbb /edited|\
            100644 0 0 2 haa /grown|100644 7 0 1 t1 /owned|100644 0 0 1 t1 /same|\
            100644 0 0 1 haa /touched|";
        let Comparison { changes, unsettled } = compare(listing(old), listing(new)).unwrap();
        let changes: Vec<_> = changes
            .iter()
            .map(|(path, change)| format!("{} {}", change.letter_and_word().0, escape(path)))
            .collect();
        assert_eq!(changes, ["A /a b", "M /edited", "D /gone", "M /grown", "M /owned"]);
        assert_eq!(unsettled, [b"/touched"]);
    }

    #[test]
    fn a_damaged_listing_is_an_error() {
        assert!(Listing::new(&b"100644 0 0 1 t1 /cut"[..]).is_err());
        assert!(Listing::new(&b"100644 0 0\0"[..]).is_err());
        assert!(compare(listing("0 0 0 0 - /b|0 0 0 0 - /a|"), listing("")).is_err());
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        /// Init lists a folder's contents straight after it, so `/a/b` comes before `/a.b`.
        #[test]
        fn exactly_the_paths_that_one_side_lacks_are_changes(
            old in btree_set(vec("[a .\\n]{1,2}", 1..3), 0..12),
            new in btree_set(vec("[a .\\n]{1,2}", 1..3), 0..12),
        ) {
            let path = |names: &Vec<String>| format!("/{}", names.join("/"));
            let [before, after] = [&old, &new].map(|paths| {
                paths.iter().map(|names| format!("0 0 0 0 - {}|", path(names))).collect::<String>()
            });
            let deleted = old.difference(&new).map(|names| (path(names).into(), Change::Deleted));
            let added = new.difference(&old).map(|names| (path(names).into(), Change::Added));
            let found = compare(listing(&before), listing(&after)).unwrap().changes;
            prop_assert_eq!(found, deleted.chain(added).collect::<BTreeMap<Vec<u8>, _>>());
        }
    }
}
