//! What the flags of `image build` say to do, in the order in which they were given.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::{Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches};
use coppice_api::ExecRequest;
use serde_json::{Value, json};

use super::guest::Guest;
use super::library::Description;
use crate::copy;
use crate::output::{Output, notice};

/// A change to the disk.
#[derive(Clone, Debug, PartialEq)]
pub enum SetUp {
    Run { typed: String, argv: Vec<String> },
    Copy { from: PathBuf, to: String },
}

pub struct Steps {
    pub set_up: Vec<SetUp>,
    /// Entries of the image's `warm` list.
    pub warm: Vec<Value>,
}

impl Steps {
    /// Changes the disk of a guest that has just booted from `image`.
    pub fn set_up(&self, mut guest: Guest, image: &Description) -> Result<Guest> {
        image.cwd.iter().try_for_each(|cwd| guest.make_folder(cwd))?;
        for (number, step) in (1..).zip(&self.set_up) {
            let counted = format!("step {number} of {}", self.set_up.len());
            let done = match step {
                SetUp::Run { typed, argv } => {
                    notice(format_args!("{counted}: {typed}"));
                    guest
                        .run(&ExecRequest { argv: Some(argv.clone()), ..Default::default() }, false)
                }
                SetUp::Copy { from, to } => {
                    notice(format_args!("{counted}: copy {} to {to}", from.display()));
                    copy_in(&mut guest, from, to)
                }
            };
            done.with_context(|| format!("{counted} failed"))?;
        }
        Ok(guest)
    }
}

/// As a Dockerfile's `COPY`: a folder stands for what it holds, and missing folders are created.
fn copy_in(guest: &mut Guest, from: &Path, to: &str) -> Result<()> {
    // With `./` before it, a colon in it names no sandbox.
    let mut from = Path::new(".").join(from);
    if from.is_dir() {
        from.push(".");
    }
    let to = format!("{}:{to}", guest.id);
    copy::run(Output { json: false }, &from, to.as_ref(), copy::Choice::default())
}

/// As in a Dockerfile, a JSON list of words is run as it is, and anything else by the shell.
fn argv(command: &str) -> Result<Vec<String>, &'static str> {
    match serde_json::from_str::<Vec<String>>(command) {
        Ok(words) if words.is_empty() => Err("the list has no program"),
        Ok(words) => Ok(words),
        Err(_) => Ok(["/bin/sh", "-c", command].map(String::from).into()),
    }
}

fn run(command: &str) -> Result<SetUp, &'static str> {
    Ok(SetUp::Run { typed: command.into(), argv: argv(command)? })
}

fn copy(pair: &str) -> Result<SetUp, String> {
    let parts = pair.rsplit_once(':').filter(|(from, to)| !from.is_empty() && !to.is_empty());
    let (from, to) = parts.ok_or("expected SRC:DST")?;
    // Found now, and not after minutes of earlier steps.
    std::fs::metadata(from).map_err(|error| format!("cannot read {from:?}: {error}"))?;
    Ok(SetUp::Copy { from: from.into(), to: to.into() })
}

impl Args for Steps {
    fn augment_args(command: Command) -> Command {
        let flag = |name, value, help| {
            Arg::new(name).long(name).value_name(value).help(help).action(ArgAction::Append)
        };
        command.args([
            flag("run", "CMD", "Run a set-up command, such as one that installs packages")
                .value_parser(run),
            flag("copy", "SRC:DST", "Copy a file, or what a folder holds, into the image")
                .value_parser(copy),
            flag("start", "CMD", "Start a server, which every sandbox finds running").value_parser(
                |command: &str| argv(command).map(|argv| json!({"argv": argv, "background": true})),
            ),
            flag("warm", "CMD", "Run a warm-up command, such as one that waits for a server")
                .value_parser(|command: &str| argv(command).map(Value::from)),
            flag("warm-code", "CODE", "Run Python where later cells will, such as 'import pandas'")
                .value_parser(|code: &str| Ok::<_, String>(json!({"code": code}))),
        ])
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for Steps {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let set_up = in_order(matches, &["run", "copy"]);
        Ok(Self { set_up, warm: in_order(matches, &["start", "warm", "warm-code"]) })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|steps| *self = steps)
    }
}

fn in_order<T: Clone + Send + Sync + 'static>(matches: &ArgMatches, flags: &[&str]) -> Vec<T> {
    let given = |flag: &&str| Some(matches.indices_of(flag)?.zip(matches.get_many::<T>(flag)?));
    let mut all: Vec<_> = flags.iter().filter_map(given).flatten().collect();
    all.sort_unstable_by_key(|&(index, _)| index);
    all.into_iter().map(|(_, value)| value.clone()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn steps_keep_their_order_across_flags() {
        let words =
            ["", "--run", "a", "--warm", "b", "--copy", "/:/c", "--start", r#"["d", "e f"]"#];
        let words = words.into_iter().chain(["--run", "[ -e g ]", "--warm-code", "h"]);
        let matches = Steps::augment_args(Command::new("")).try_get_matches_from(words).unwrap();
        let Steps { set_up, warm } = Steps::from_arg_matches(&matches).unwrap();
        let shell = |typed: &str| SetUp::Run {
            typed: typed.into(),
            argv: vec!["/bin/sh".into(), "-c".into(), typed.into()],
        };
        let copy = SetUp::Copy { from: "/".into(), to: "/c".into() };
        assert_eq!(set_up, [shell("a"), copy, shell("[ -e g ]")]);
        let started = json!({"argv": ["d", "e f"], "background": true});
        assert_eq!(warm, [json!(["/bin/sh", "-c", "b"]), started, json!({"code": "h"})]);
    }
}
