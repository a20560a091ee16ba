//! Going through two listings at once, so that only the changes are held in memory.

use std::cmp::Ordering;

use coppice_api::{ChangeKind, ErrorKind, Result};

use super::listing::{Entry, Listing, Source};

/// Room for a million changes. A guest can invent any number.
const MAX_BYTES: usize = 128 << 20;

#[derive(Clone, Debug)]
pub struct Difference {
    pub kind: ChangeKind,
    /// As it is listed, with `/` for the folder that is compared.
    pub path: Vec<u8>,
    /// For each side that has it, whether it is a folder there.
    pub folders: [Option<bool>; 2],
    /// Only hashes can tell whether it has changed.
    pub is_in_doubt: bool,
}

impl Difference {
    /// Whether it is nothing else on either side.
    pub fn is_folder(&self) -> bool {
        !self.folders.contains(&Some(false))
    }

    /// As init's `files` commands take a change.
    pub fn record(&self, is_folder: bool) -> Vec<u8> {
        let head = [self.kind.letter() as u8, if is_folder { b'd' } else { b'-' }];
        [&head[..], &self.path, b"\0"].concat()
    }

    pub fn cost(&self) -> usize {
        size_of::<Self>() + self.path.len()
    }
}

pub fn compare<S: Source>(old: &mut Listing<S>, new: &mut Listing<S>) -> Result<Vec<Difference>> {
    let mut differences = Vec::new();
    let mut bytes = 0;
    loop {
        let order = match (old.peek(), new.peek()) {
            (Some(old), Some(new)) => old.order(new),
            (Some(_), None) => Ordering::Less,
            (None, _) => Ordering::Greater,
        };
        let before = old.take_if(order.is_le())?;
        let after = new.take_if(order.is_ge())?;
        let folders = [&before, &after].map(|entry| entry.as_ref().map(Entry::is_folder));
        let (kind, is_in_doubt, Entry { path, .. }) = match (before, after) {
            (None, None) => return Ok(differences),
            (Some(old), Some(new)) if old == new => continue,
            (Some(old), Some(new)) => (ChangeKind::Modified, may_be_same(&old, &new), new),
            (Some(old), None) => (ChangeKind::Deleted, false, old),
            (None, Some(new)) => (ChangeKind::Added, false, new),
        };
        let difference = Difference { kind, path, folders, is_in_doubt };
        bytes += difference.cost();
        if bytes > MAX_BYTES {
            let mib = MAX_BYTES >> 20;
            let why =
                format_args!("the changed paths come to over {mib} MiB; give a narrower path");
            return Err(ErrorKind::OverBudget.because(why));
        }
        differences.push(difference);
    }
}

/// For two entries of one path that are unlike.
fn may_be_same(old: &Entry, new: &Entry) -> bool {
    let is_hashed = old.stamp.starts_with(b"h") && new.stamp.starts_with(b"h");
    !is_hashed && old.attributes == new.attributes
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::collection::{btree_set, vec};
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// Gives three bytes at a time.
    impl Source for std::vec::IntoIter<u8> {
        fn read(&mut self) -> Result<Option<Vec<u8>>> {
            Ok(Some(self.take(3).collect::<Vec<_>>()).filter(|bytes| !bytes.is_empty()))
        }
    }

    /// Each record ends with `|`, and a change that is in doubt has `?` for its letter.
    fn changes(old: &str, new: &str) -> Result<Vec<String>> {
        let listing = |text: &str| Listing::new(text.replace('|', "\0").into_bytes().into_iter());
        let show = |it: Difference| {
            let letter = if it.is_in_doubt { '?' } else { it.kind.letter() };
            format!("{letter} {}", String::from_utf8(it.path).unwrap())
        };
        Ok(compare(&mut listing(old)?, &mut listing(new)?)?.into_iter().map(show).collect())
    }

    #[test]
    fn only_files_whose_stamps_leave_doubt_are_hashed() {
        let old = "40755 0 0 0 - /dir|100644 0 0 1 haa /edited|100644 0 0 1 t1 /gone|\
            100644 0 0 1 t1 /grown|100644 0 0 1 t1 /owned|100644 0 0 1 t1 /same|\
            100644 0 0 1 t1 /touched|";
        let new = "100644 0 0 1 haa /a b|40755 0 0 0 - /dir|100644 0 0 1 hbb /edited|\
            100644 0 0 2 haa /grown|100644 7 0 1 t1 /owned|100644 0 0 1 t1 /same|\
            100644 0 0 1 haa /touched|";
        let expected = ["A /a b", "M /edited", "D /gone", "M /grown", "M /owned", "? /touched"];
        assert_eq!(changes(old, new).unwrap(), expected);
    }

    #[test]
    fn a_damaged_listing_is_an_error() {
        for listing in ["100644 0 0 1 t1 /cut", "100644 0 0|", "0 0 0 0 - /b|0 0 0 0 - /a|"] {
            assert!(changes(listing, "").is_err(), "{listing}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default()
        })]

        /// Init lists a folder's contents straight after it, so `/a/b` comes before `/a.b`.
        #[test]
        fn exactly_the_paths_that_one_side_lacks_are_changes(
            old in btree_set(vec("[a .\\n]{1,2}", 1..3), 0..12),
            new in btree_set(vec("[a .\\n]{1,2}", 1..3), 0..12),
        ) {
            let [before, after] = [&old, &new].map(|paths| {
                let record = |names: &Vec<String>| format!("0 0 0 0 - /{}|", names.join("/"));
                paths.iter().map(record).collect::<String>()
            });
            let deleted = old.difference(&new).map(|names| format!("D /{}", names.join("/")));
            let added = new.difference(&old).map(|names| format!("A /{}", names.join("/")));
            let found = BTreeSet::from_iter(changes(&before, &after).unwrap());
            prop_assert_eq!(found, deleted.chain(added).collect::<BTreeSet<_>>());
        }
    }
}
