//! `docs/commands.md` is made from the command line's own help.

use std::fmt::Write;
use std::{env, fs};

use clap::{Arg, Command, CommandFactory};

use crate::args::Cli;

const PAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/commands.md");
const INTRODUCTION: &str = "# Commands and flags

This page is generated from `coppice --help`. [The `coppice` command](cli.md) explains what the commands print, and how they behave.
Every command takes `--json`.
";

fn describe(command: &Command, page: &mut String) {
    if command.has_subcommands() {
        let is_shown = |command: &&Command| !command.is_hide_set() && command.get_name() != "help";
        let own = command.get_subcommands().filter(is_shown);
        return own.for_each(|command| describe(command, page));
    }
    let usage = command.clone().render_usage().to_string();
    let name = command.get_bin_name().unwrap();
    let about = command.get_long_about().or(command.get_about()).unwrap().to_string();
    let about = about.trim_end_matches('.');
    write!(page, "\n## {name}\n\n{about}.\n\n    {}\n", usage.trim_start_matches("Usage: "))
        .unwrap();
    let is_its_own =
        |arg: &&Arg| !arg.is_global_set() && !arg.is_hide_set() && arg.get_id() != "help";
    let rows: String = command.get_arguments().filter(is_its_own).map(row).collect();
    if !rows.is_empty() {
        write!(page, "\n| argument | meaning |\n|---|---|\n{rows}").unwrap();
    }
}

fn row(arg: &Arg) -> String {
    let short = arg.get_short().filter(|_| arg.get_long().is_some());
    let short = short.map(|letter| format!("`-{letter}`, ")).unwrap_or_default();
    let mut help = arg.get_help().unwrap_or_else(|| panic!("{arg} has no help")).to_string();
    if let ([default], true) = (arg.get_default_values(), arg.get_action().takes_values()) {
        write!(help, " [default: {}]", default.display()).unwrap();
    }
    format!("| {short}`{arg}` | {} |\n", help.replace('|', "\\|").replace('*', "\\*"))
}

#[test]
fn the_manual_has_every_command_and_flag() {
    let mut command = Cli::command();
    command.build();
    let mut page = String::from(INTRODUCTION);
    describe(&command, &mut page);
    if env::var_os("COPPICE_BLESS").is_some() {
        fs::write(PAGE, &page).unwrap();
    }
    let is_current = fs::read_to_string(PAGE).unwrap() == page;
    assert!(is_current, "docs/commands.md is out of date: see docs/testing.md#generated-files");
}
