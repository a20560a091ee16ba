//! Users and groups, from `/etc/passwd` and `/etc/group`. A static binary has no NSS.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use coppice_archive::read_regular;

const LONGEST_FILE: u64 = 4 << 20;
/// Read after the image's own lines, so that root can work without them.
const ROOT_USER: &str = "root:x:0:0::/root:";
const ROOT_GROUP: &str = "root:x:0:";

/// Whom a call runs as.
#[derive(Debug, PartialEq, Eq)]
pub struct Account {
    /// Its name, or else its number.
    pub name: String,
    /// Its home folder.
    pub home: String,
    /// Its user id.
    pub uid: u32,
    /// Its primary group.
    pub gid: u32,
    /// Sorted, and with `gid` among them.
    pub groups: Vec<u32>,
}

impl Account {
    /// Finds `name`, `uid`, or either with `:group`.
    pub fn look_up(spec: &str) -> Result<Self> {
        Self::resolve(spec, &read("/etc/passwd"), &read("/etc/group"))
    }

    fn resolve(spec: &str, passwd: &str, group: &str) -> Result<Self> {
        let (user, chosen_group) = spec.split_once(':').unwrap_or((spec, ""));
        let users = || {
            records(passwd, ROOT_USER).filter_map(|[name, _, uid, gid, _, home]| {
                Some((name, id(uid)?, id(gid)?, if home.is_empty() { "/" } else { home }))
            })
        };
        let groups = || {
            records(group, ROOT_GROUP)
                .filter_map(|[name, _, gid, members]| Some((name, id(gid)?, members)))
        };

        let found = match id(user) {
            // A number needs no entry. It is then in root's group, as in a container.
            Some(uid) => users().find(|entry| entry.1 == uid).or(Some((user, uid, 0, "/"))),
            None => users().find(|entry| entry.0 == user),
        };
        let (name, uid, mut gid, home) =
            found.with_context(|| format!("no user {user:?} in /etc/passwd"))?;
        if !chosen_group.is_empty() {
            let named = || groups().find(|entry| entry.0 == chosen_group).map(|entry| entry.1);
            let found = id(chosen_group).or_else(named);
            gid = found.with_context(|| format!("no group {chosen_group:?} in /etc/group"))?;
        }

        let is_member = |members: &str| members.split(',').any(|member| member == name);
        let joined = groups().filter(|(.., members)| chosen_group.is_empty() && is_member(members));
        let mut groups: Vec<_> = joined.map(|entry| entry.1).chain([gid]).collect();
        groups.sort_unstable();
        groups.dedup();
        Ok(Self { name: name.into(), home: home.into(), uid, gid, groups })
    }
}

/// The name of each user, by id.
pub fn user_names() -> HashMap<u32, String> {
    names(&read("/etc/passwd"), ROOT_USER)
}

/// The name of each group, by id.
pub fn group_names() -> HashMap<u32, String> {
    names(&read("/etc/group"), ROOT_GROUP)
}

fn names(text: &str, last: &str) -> HashMap<u32, String> {
    let mut names = HashMap::new();
    for (number, name) in records(text, last).filter_map(|[name, _, it]| Some((id(it)?, name))) {
        names.entry(number).or_insert_with(|| name.into());
    }
    names
}

fn read(path: &str) -> String {
    let bytes = read_regular(Path::new(path), LONGEST_FILE).unwrap_or_default();
    String::from_utf8_lossy(&bytes).into()
}

/// Reads a leading `~` or `~USER` as the shell does.
pub fn expand_home(path: &OsStr, home: &Path) -> PathBuf {
    let Some(rest) = path.as_bytes().strip_prefix(b"~") else { return path.into() };
    let (user, below) =
        rest.split_at(rest.iter().position(|&byte| byte == b'/').unwrap_or(rest.len()));
    let mut expanded = match Account::look_up(&String::from_utf8_lossy(user)) {
        _ if user.is_empty() => home.as_os_str().to_owned(),
        Ok(account) if account.name.as_bytes() == user && id(&account.name).is_none() => {
            account.home.into()
        }
        _ => return path.into(),
    };
    expanded.push(OsStr::from_bytes(below));
    expanded.into()
}

/// The first `N` fields of each line that has so many.
fn records<'a, const N: usize>(text: &'a str, last: &'a str) -> impl Iterator<Item = [&'a str; N]> {
    let lines = text.trim_start_matches('\u{feff}').lines().chain([last]).map(str::trim);
    lines
        .filter(|line| !line.starts_with(['#', ':']) && !line.contains('\0'))
        .filter_map(|line| line.split(':').take(N).collect::<Vec<_>>().try_into().ok())
}

/// To the kernel the highest id means "no change", which would leave a call running as root.
fn id(text: &str) -> Option<u32> {
    text.parse().ok().filter(|&id| id != u32::MAX)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const PASSWD: &str =
        "\u{feff}ada:x:1000:100:Ada:/home/ada:/bin/sh\r\n# note\nbroken\nbad:x:-1:0:::\n";
    const GROUP: &str = "users:x:100:\r\nwheel:x:10:bob,ada\r\nother:x:11:adam\n";

    fn resolve(spec: &str) -> Result<Account> {
        Account::resolve(spec, PASSWD, GROUP)
    }

    #[test]
    fn a_user_has_its_home_and_groups_by_name_or_number() {
        let ada = Account {
            name: "ada".into(),
            home: "/home/ada".into(),
            uid: 1000,
            gid: 100,
            groups: vec![10, 100],
        };
        assert_eq!(resolve("ada").unwrap(), ada);
        assert_eq!(resolve("1000").unwrap(), ada);
        assert_eq!(resolve("ada:other").unwrap().groups, [11]);
        assert_eq!(resolve("ada:7").unwrap().gid, 7);
    }

    #[test]
    fn root_and_plain_numbers_need_no_files() {
        assert_eq!(Account::resolve("root:root", "", "").unwrap().home, "/root");
        assert_eq!(Account::resolve("42", "", "").unwrap().groups, [0]);
    }

    #[test]
    fn an_unknown_name_is_refused_by_name() {
        for (spec, name) in
            [("eve", "eve"), ("bad", "bad"), ("ada:staff", "staff"), ("4294967295", "4294967295")]
        {
            assert!(resolve(spec).unwrap_err().to_string().contains(name));
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn junk_lines_do_not_hide_a_user(junk in "[b-d2-9:,#\\x00\r\n é]{0,200}") {
            let passwd = format!("{junk}\nada:x:1000:100::/home/ada:\n");
            let ada = Account::resolve("ada", &passwd, &junk).unwrap();
            prop_assert_eq!((ada.uid, ada.groups), (1000, vec![100]));
        }
    }
}
