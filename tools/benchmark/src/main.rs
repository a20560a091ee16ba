//! The benchmark: times the monitor as its client, each row against a baseline.
//!
//! A row and its baseline alternate in one run. A time lasts until the guest has answered its next
//! request, and every answer is checked. Where a choice favours one side, it favours the baseline.

mod bench;
mod console;
mod copy;
mod image;
mod lab;
mod memory;
mod monitor;
mod plot;
mod probe;
mod reload;
mod report;
mod rival;
mod rows;
mod trace;

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;
use clap::builder::PossibleValuesParser;

use bench::Bench;
use report::{Failure, Guest, Report, Row};
use rows::ROWS;

/// Measures checkpoint, rollback and fork against their baselines.
///
/// Exits with 1 if a row could not be measured. A missed target shows only in the report. Snapshots
/// go under TMPDIR: rollback_big_ram needs 9 GiB there, and as much free memory.
#[derive(Parser)]
#[command(name = "tools/bench", bin_name = "tools/bench")]
struct Options {
    /// Print JSON instead of a table
    #[arg(long)]
    json: bool,
    /// Run only these rows
    #[arg(long, value_name = "ROW,...", value_delimiter = ',',
        value_parser = PossibleValuesParser::new(ROWS.iter().map(|row| row.name)))]
    only: Vec<String>,
    /// The Firecracker to compare with. Without it coppice-vmm reloads, and those ratios do not
    /// count; and QEMU boots and moves data
    #[arg(long, value_name = "PATH")]
    firecracker: Option<PathBuf>,
    /// Run no row, but print an SVG of rollback time against pages dirtied
    #[arg(long, conflicts_with_all = ["json", "only"])]
    plot: bool,
    /// Run no row, but record the Linux calls that the replay rows repeat. They do that themselves
    /// if the cache has none for this image
    #[arg(long, conflicts_with_all = ["json", "only", "plot"])]
    record: bool,
}

fn main() -> ExitCode {
    run(Options::parse()).unwrap_or_else(|error| {
        eprintln!("bench: {error:#}");
        ExitCode::FAILURE
    })
}

fn run(options: Options) -> Result<ExitCode> {
    let bench = Bench::new(options.firecracker)?;
    if options.plot {
        write!(io::stdout(), "{}", plot::draw(&bench)?)?;
        return Ok(ExitCode::SUCCESS);
    }
    if options.record {
        lab::prepare(&bench, Guest::Linux)?;
        return trace::record_all(&bench).map(|()| ExitCode::SUCCESS);
    }
    let wanted = |name: &str| options.only.is_empty() || options.only.iter().any(|row| row == name);
    let mut report = Report::default();
    let mut for_lab = Vec::new();
    for spec in ROWS.iter().filter(|spec| wanted(spec.name)) {
        if lab::is_needed_for(&bench, spec.guest)? {
            for_lab.push(spec);
            continue;
        }
        eprintln!("bench: {}", spec.name);
        match lab::prepare(&bench, spec.guest).and_then(|()| (spec.measure)(&bench)) {
            Ok(measured) => report.rows.push(Row::new(spec, measured, bench::in_lab())),
            Err(error) => report.failures.push(Failure::new(spec, &error)),
        }
    }
    if !for_lab.is_empty() {
        let emulated = lab::run(&bench, &for_lab).unwrap_or_else(|error| Report {
            rows: Vec::new(),
            failures: for_lab.iter().map(|spec| Failure::new(spec, &error)).collect(),
        });
        report.rows.extend(emulated.rows);
        report.failures.extend(emulated.failures);
    }
    if options.json {
        writeln!(io::stdout(), "{}", serde_json::to_string_pretty(&report)?)?;
    } else {
        write!(io::stdout(), "{report}")?;
    }
    Ok(u8::from(!report.failures.is_empty()).into())
}
