//! From samples to the table and the JSON.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::bench::Bench;

#[derive(Clone, Copy, PartialEq)]
pub enum Guest {
    Probe,
    Linux,
}

pub struct Spec {
    pub name: &'static str,
    pub measures: &'static str,
    /// The most that the ratio may be.
    pub target: f64,
    pub unit: &'static str,
    pub guest: Guest,
    pub measure: fn(&Bench) -> anyhow::Result<Measured>,
}

/// What a row is measured against.
#[derive(Clone, Copy)]
pub struct Baseline {
    pub name: &'static str,
    /// False for a stand-in, against which the target means nothing.
    pub counts: bool,
}

impl Baseline {
    pub const fn new(name: &'static str) -> Self {
        Self { name, counts: true }
    }
}

/// One measurement of a row.
pub struct Sample {
    pub value: f64,
    /// The pages that the monitor says it moved.
    pub pages: Option<u64>,
}

pub struct Measured {
    pub baseline: Baseline,
    /// Each of the row's samples, and the baseline's next to it. Never empty.
    pub rounds: Vec<(Sample, f64)>,
}

#[derive(Serialize, Deserialize)]
pub struct Row {
    name: String,
    host: String,
    unit: String,
    p50: f64,
    p99: f64,
    baseline: String,
    baseline_p50: f64,
    ratio: f64,
    target: f64,
    /// Null against a stand-in baseline.
    met: Option<bool>,
    pages: Option<u64>,
    rounds: usize,
    measures: String,
}

impl Row {
    pub fn new(spec: &Spec, Measured { baseline, rounds }: Measured, emulated: bool) -> Self {
        let values = || rounds.iter().map(|(sample, _)| sample.value);
        let pages = rounds.iter().filter_map(|(sample, _)| Some(sample.pages? as f64));
        let p50 = percentile(values(), 50).unwrap_or(f64::NAN);
        let baseline_p50 = percentile(rounds.iter().map(|round| round.1), 50).unwrap_or(f64::NAN);
        let ratio = p50 / baseline_p50;
        Self {
            name: spec.name.into(),
            host: if emulated { "emulated" } else { "native" }.into(),
            unit: spec.unit.into(),
            p50,
            p99: percentile(values(), 99).unwrap_or(f64::NAN),
            baseline: baseline.name.into(),
            baseline_p50,
            ratio,
            target: spec.target,
            met: baseline.counts.then_some(ratio <= spec.target),
            pages: percentile(pages, 50).map(|pages| pages.round() as i64).map(i64::unsigned_abs),
            rounds: rounds.len(),
            measures: spec.measures.into(),
        }
    }
}

/// By nearest rank, so always a value that was seen.
pub fn percentile(values: impl Iterator<Item = f64>, percent: usize) -> Option<f64> {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    let rank = (values.len() * percent).div_ceil(100);
    values.get(rank.checked_sub(1)?).copied()
}

#[derive(Serialize, Deserialize)]
pub struct Failure {
    name: String,
    error: String,
}

impl Failure {
    pub fn new(spec: &Spec, error: &anyhow::Error) -> Self {
        Self { name: spec.name.into(), error: format!("{error:#}") }
    }
}

#[derive(Default, Serialize, Deserialize)]
pub struct Report {
    pub rows: Vec<Row>,
    pub failures: Vec<Failure>,
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let mut line =
            |[name, host, p50, p99, pages, base, ratio, target, verdict, against]: [&str; 10]| {
                write!(f, "{name:<20}{host:<9}{p50:>10}{p99:>11}{pages:>7}{base:>11}")?;
                writeln!(f, "{ratio:>8}{target:>7}  {verdict:<8}{against}")
            };
        line(["row", "host", "p50", "p99", "pages", "baseline", "ratio", "target", "", "against"])?;
        for row in &self.rows {
            let [p50, p99, base] =
                [row.p50, row.p99, row.baseline_p50].map(|value| human(value, &row.unit));
            let pages = row.pages.map_or("-".into(), |pages| pages.to_string());
            let ratio = format!("{:.3}", row.ratio);
            let target = row.target.to_string();
            let verdict = match row.met {
                Some(true) => "met",
                Some(false) => "MISSED",
                None => "n/a",
            };
            line([
                &row.name,
                &row.host,
                &p50,
                &p99,
                &pages,
                &base,
                &ratio,
                &target,
                verdict,
                &row.baseline,
            ])?;
        }
        writeln!(f)?;
        for row in &self.rows {
            writeln!(f, "{:<20}{} (n = {})", row.name, row.measures, row.rounds)?;
        }
        if self.rows.iter().any(|row| row.met.is_none()) {
            writeln!(
                f,
                "\nn/a: that target is for Firecracker's reload; pass --firecracker PATH."
            )?;
        }
        if self.rows.iter().any(|row| row.unit == "bytes") {
            writeln!(f, "\n{}", crate::memory::COUNTED)?;
        }
        for Failure { name, error } in &self.failures {
            writeln!(f, "\n{name} FAILED: {error}")?;
        }
        Ok(())
    }
}

fn human(mut value: f64, unit: &str) -> String {
    if unit == "pages" {
        return value.to_string();
    }
    let (step, units): (_, &[_]) = match unit {
        "bytes" => (1024.0, &["B", "KiB", "MiB", "GiB"]),
        _ => (1000.0, &["µs", "ms", "s"]),
    };
    let mut index = 0;
    while value.abs() >= step && index + 1 < units.len() {
        value /= step;
        index += 1;
    }
    let decimals = if value.abs() < 100.0 { 2 } else { 0 };
    format!("{value:.decimals$} {}", units[index])
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::rows::ROWS;

    fn report(value: f64, counts: bool) -> Report {
        let sample = |value| Sample { value, pages: Some(7) };
        let measured = Measured {
            baseline: Baseline { name: "copy", counts },
            rounds: vec![(sample(9e3), 1.0), (sample(value), 1e3), (sample(1.0), 9e3)],
        };
        Report { rows: vec![Row::new(&ROWS[0], measured, false)], failures: Vec::new() }
    }

    #[test]
    fn the_ratio_is_of_the_two_medians() {
        let row = &serde_json::to_value(report(1100.0, true)).unwrap()["rows"][0];
        assert_eq!([&row["p50"], &row["p99"], &row["ratio"]], [1100.0, 9e3, 1.1]);
        assert_eq!(row["met"], true);
        assert_eq!(row["pages"], 7);
    }

    #[test]
    fn a_miss_is_shown() {
        assert!(report(1251.0, true).to_string().contains("MISSED"));
        assert!(!report(1250.0, true).to_string().contains("MISSED"));
    }

    #[test]
    fn a_target_is_never_met_against_a_stand_in() {
        assert_eq!(report(2.0, false).rows[0].met, None);
    }
}
