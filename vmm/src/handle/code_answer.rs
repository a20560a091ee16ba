//! What an interpreter's keeper says of a cell. None of it is trusted.

use coppice_api::{CellError, CellResult, Display, ErrorKind, Language, Result};
use coppice_protocol::{CellEnd, CellEvent, MAX_CELL_DISPLAYS, TIMED_OUT, unpack};
use serde::Deserialize;
use serde_json::value::RawValue;

use crate::sandbox::Outcome;

/// The most of a failed interpreter's own complaints to quote.
const LONGEST_COMPLAINT: usize = 2000;

/// Something that a cell has put out.
#[derive(Debug)]
pub enum CellOutput {
    /// On its stdout.
    Stdout(Vec<u8>),
    /// On its stderr.
    Stderr(Vec<u8>),
    /// By `display`, as a figure, or as its value.
    Display(Box<Display>),
}

#[derive(Deserialize)]
struct Report {
    value: Option<String>,
    error: Option<CellError>,
    /// An init of the first release has these in place of displays.
    #[serde(default)]
    figures: Vec<Png>,
}

/// One that is too short for a PNG is refused: millions of those would fit in one report.
#[derive(Deserialize)]
#[serde(try_from = "String")]
struct Png(String);

impl TryFrom<String> for Png {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        (text.len() >= 64).then_some(Self(text)).ok_or("a figure is no PNG")
    }
}

#[derive(Deserialize)]
struct Shown {
    main: bool,
    data: Forms,
}

#[derive(Deserialize)]
struct Forms {
    #[serde(rename = "text/plain")]
    text: Option<String>,
    #[serde(rename = "text/html")]
    html: Option<String>,
    #[serde(rename = "text/markdown")]
    markdown: Option<String>,
    #[serde(rename = "text/latex")]
    latex: Option<String>,
    #[serde(rename = "image/svg+xml")]
    svg: Option<String>,
    #[serde(rename = "image/png")]
    png: Option<String>,
    #[serde(rename = "image/jpeg")]
    jpeg: Option<String>,
    #[serde(rename = "application/pdf")]
    pdf: Option<String>,
    #[serde(rename = "application/json")]
    json: Option<Box<RawValue>>,
}

impl CellOutput {
    fn of(event: CellEvent<'_>) -> Option<Self> {
        let Shown { main, data } = match event {
            CellEvent::Stdout(bytes) => return Some(Self::Stdout(bytes.into())),
            CellEvent::Stderr(bytes) => return Some(Self::Stderr(bytes.into())),
            CellEvent::Display(json) => serde_json::from_slice(json).ok()?,
        };
        let Forms { text, html, markdown, latex, svg, png, jpeg, pdf, json } = data;
        let json = json.map(|json| json.get().into());
        let display = Display { main, text, html, markdown, latex, svg, png, jpeg, pdf, json };
        Some(Self::Display(display.into()))
    }
}

/// Takes the whole events from the start of `answer`.
pub fn take_outputs(answer: &mut &[u8]) -> impl Iterator<Item = CellOutput> {
    std::iter::from_fn(|| CellEvent::take_from(answer)).filter_map(CellOutput::of)
}

/// The output in what follows the last event.
pub fn take_rest(rest: &[u8]) -> Vec<CellOutput> {
    let Some(end) = unpack::<CellEnd>(rest) else { return Vec::new() };
    vec![CellOutput::Stdout(end.stdout.into()), CellOutput::Stderr(end.stderr.into())]
}

/// The report is `None` if the interpreter died.
fn read_end(mut answer: &[u8]) -> Option<(CellEnd<'_>, Option<Report>)> {
    while CellEvent::take_from(&mut answer).is_some() {}
    let end: CellEnd = unpack(answer)?;
    let report = end.report.map(serde_json::from_str).transpose().ok()?;
    Some((end, report))
}

/// Whether an atomic cell whose call had this outcome is kept.
pub fn is_success(call: &Outcome) -> bool {
    read_end(&call.stdout).is_some_and(|(end, report)| {
        !end.timed_out && report.is_some_and(|report| report.error.is_none())
    })
}

/// From the outcome of the call to the keeper, to that of the cell.
pub fn interpret(mut outcome: Outcome, language: Language) -> Result<(Outcome, CellResult)> {
    let answer = std::mem::take(&mut outcome.stdout);
    let complaint = std::mem::take(&mut outcome.stderr);
    let mut result = CellResult::default();
    for output in take_outputs(&mut &answer[..]) {
        match output {
            CellOutput::Stdout(bytes) => outcome.stdout.extend(bytes),
            CellOutput::Stderr(bytes) => outcome.stderr.extend(bytes),
            CellOutput::Display(_) if result.displays.len() == MAX_CELL_DISPLAYS => {}
            CellOutput::Display(display) => {
                result.figures.extend(display.png.clone());
                result.displays.push(*display);
            }
        }
    }
    let Some((end, report)) = read_end(&answer) else {
        result.error = explain_silence(&outcome, &complaint, language)?;
        outcome.stderr.extend(complaint);
        return Ok((outcome, result));
    };
    outcome.stdout.extend(end.stdout);
    outcome.stderr.extend(end.stderr);
    outcome.truncated = end.truncated;
    outcome.timed_out |= end.timed_out;
    if let Some(Report { value, error, figures }) = report {
        outcome.exit_code = error.is_some().into();
        result.value = value;
        result.error = error;
        result.figures.extend(figures.into_iter().map(|png| png.0));
    } else {
        result.error = Some(died(&outcome));
    }
    if outcome.timed_out {
        outcome.exit_code = TIMED_OUT;
    }
    Ok((outcome, result))
}

/// For a keeper that has not told of the cell's end.
fn explain_silence(
    call: &Outcome,
    complaint: &[u8],
    language: Language,
) -> Result<Option<CellError>> {
    match call.exit_code {
        _ if call.timed_out || call.guest_failure.is_some() => Ok(None),
        0 => Err(ErrorKind::GuestFailed.because("the interpreter's answer makes no sense")),
        // It could not start the interpreter.
        1..=3 => {
            let why = String::from_utf8_lossy(&complaint[..complaint.len().min(LONGEST_COMPLAINT)]);
            let why = format_args!("this sandbox cannot run {language} cells: {}", why.trim());
            Err(ErrorKind::BadRequest.because(why))
        }
        _ => Ok(Some(died(call))),
    }
}

fn died(call: &Outcome) -> CellError {
    let cause = match call.exit_code {
        _ if call.out_of_memory => "ran out of memory".into(),
        code @ 129..=192 => format!("was killed by signal {}", code - 128),
        code => format!("exited with status {code}"),
    };
    let state = if call.rolled_back { "" } else { ", and its state is lost" };
    let message = format!("the interpreter {cause}{state}");
    CellError { name: "InterpreterDied".into(), message, traceback: String::new() }
}

#[cfg(test)]
mod tests {
    use coppice_protocol::pack;

    use super::*;

    fn answer(events: &[CellEvent], report: &str) -> Result<(Outcome, CellResult)> {
        let mut stdout = Vec::new();
        events.iter().for_each(|event| event.append_to(&mut stdout));
        stdout.extend(pack(&CellEnd {
            stdout: b"end",
            report: Some(report),
            ..Default::default()
        }));
        interpret(Outcome { stdout, ..Outcome::default() }, Language::Python)
    }

    #[test]
    fn events_and_the_end_make_one_result() {
        let shown = br#"{"main": false, "data": {"image/png": "iVBO", "application/json": [1]}}"#;
        let events =
            [CellEvent::Stdout(b"a "), CellEvent::Display(shown), CellEvent::Display(b"{")];
        let (outcome, result) = answer(&events, r#"{"value": "2"}"#).unwrap();
        assert_eq!(outcome.stdout, b"a end");
        assert_eq!(result.figures, ["iVBO"]);
        assert_eq!(result.displays.len(), 1);
        assert_eq!(result.displays[0].json.as_deref(), Some("[1]"));
    }

    #[test]
    fn a_guest_cannot_fill_memory_with_empty_figures_or_displays() {
        assert!(answer(&[], r#"{"figures": ["", ""]}"#).is_err());
        let empty = vec![CellEvent::Display(br#"{"main":true,"data":{}}"#); 2 * MAX_CELL_DISPLAYS];
        assert_eq!(answer(&empty, "{}").unwrap().1.displays.len(), MAX_CELL_DISPLAYS);
    }
}
