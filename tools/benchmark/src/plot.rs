//! Rollback time against pages dirtied, beside `copy` and `reload`, drawn as SVG.

use std::fmt::{self, Write};

use anyhow::Result;

use crate::bench::{Bench, time};
use crate::copy::Buffers;
use crate::probe::{self, ARENA_PAGES, BRIEF_STATE, Change, MEMORY_MIB, Model, PROBE};
use crate::report::percentile;

const PAGES: [u64; 6] = [16, 64, 256, 1024, 4096, 16384];
const ROUNDS: u64 = 11;

/// The edges of the plot's area, in pixels.
const LEFT: f64 = 70.0;
const RIGHT: f64 = 500.0;
const TOP: f64 = 40.0;
const BOTTOM: f64 = 320.0;
/// The lines of the time axis, a power of ten apart.
const TIMES: [&str; 6] = ["1 µs", "10 µs", "100 µs", "1 ms", "10 ms", "100 ms"];

/// Measures, and returns the drawing.
pub fn draw(bench: &Bench) -> Result<String> {
    let images = probe::images(bench)?;
    let (reload, brief_state) = probe::reload(bench)?;
    let monitor = images.serve()?;
    let sandbox = monitor.create(PROBE)?;
    let model = Model::filled(MEMORY_MIB);
    let state = sandbox.run("state")?;
    let mut buffers = Buffers::new();
    // So that no round pays for a page's first copy.
    model.try_out(&sandbox, Change::new(ARENA_PAGES, 0))?;
    sandbox.rollback()?;

    let mut medians = Vec::new();
    for pages in PAGES {
        let round = |round| {
            let change = Change::new(pages, pages + round);
            model.try_out(&sandbox, change)?;
            let (ours, ()) =
                time(|| sandbox.rollback().and_then(|_| sandbox.expect("state", &state)))?;
            model.check(&sandbox, change)?;
            Ok([ours, buffers.restore(change), reload.time(BRIEF_STATE, &brief_state)?])
        };
        let rounds = (0..ROUNDS).map(round).collect::<Result<Vec<_>>>()?;
        let median = |line: usize| percentile(rounds.iter().map(|round| round[line]), 50);
        medians.push([0, 1, 2].map(|line| median(line).unwrap_or(f64::NAN)));
    }
    let host = if crate::bench::in_lab() { "emulated" } else { "native" };
    Ok(svg(&medians, ["rollback", "copy", reload.baseline().name], host)?)
}

fn x(index: usize) -> f64 {
    LEFT + (RIGHT - LEFT) * index as f64 / (PAGES.len() - 1) as f64
}

fn y(decades: f64) -> f64 {
    BOTTOM - (BOTTOM - TOP) * decades / (TIMES.len() - 1) as f64
}

fn svg(medians: &[[f64; 3]], names: [&str; 3], host: &str) -> Result<String, fmt::Error> {
    let mut out = String::new();
    writeln!(
        out,
        r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 540 370" font-family="sans-serif" font-size="13">
<rect width="540" height="370" fill="white"/>
<text x="{LEFT}" y="22" font-size="15">Time to go back, by pages dirtied ({host}; medians)</text>
<text x="285" y="360" text-anchor="middle">scattered pages of 4 KiB, in a guest of {MEMORY_MIB} MiB</text>"#
    )?;
    for (decade, label) in TIMES.iter().enumerate() {
        let x = LEFT - 8.0;
        let y = y(decade as f64);
        writeln!(out, r#"<path d="M{LEFT} {y}H{RIGHT}" stroke="gainsboro"/>"#)?;
        writeln!(out, r#"<text x="{x}" y="{y}" dy="4" text-anchor="end">{label}</text>"#)?;
    }
    for (index, pages) in PAGES.iter().enumerate() {
        writeln!(out, r#"<text x="{}" y="340" text-anchor="middle">{pages}</text>"#, x(index))?;
    }
    // The labels stand at the left, where the lines are far apart.
    for (line, (name, colour)) in names.iter().zip(["seagreen", "gray", "firebrick"]).enumerate() {
        let point = |(index, times): (usize, &[f64; 3])| (x(index), y(times[line].log10()));
        let points: Vec<_> = medians.iter().enumerate().map(point).collect();
        let path: String = points.iter().map(|(x, y)| format!("{x:.0},{y:.1} ")).collect();
        writeln!(
            out,
            r#"<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="2"/>"#
        )?;
        let (x, y) = points[1];
        writeln!(
            out,
            r#"<text x="{x}" y="{y:.0}" dy="-10" text-anchor="middle" fill="{colour}">{name}</text>"#
        )?;
    }
    writeln!(out, "</svg>").map(|()| out)
}
