//! A Dockerfile's instructions, each on one line, with their here-documents set aside.
//!
//! The parser knows a here-document only straight after `RUN`, and `RUN cat >file <<EOF` is as common.

use anyhow::{Result, bail, ensure};

use super::words::split;

/// Stands for a here-document's `<<`, so that the parser passes over it.
pub const MARK: char = '\u{e000}';

pub struct Line {
    /// Where it starts in the file.
    pub number: usize,
    pub text: String,
    pub documents: Vec<HereDocument>,
}

pub struct HereDocument {
    pub name: String,
    /// Variables in it are replaced, since its name was not quoted.
    pub expands: bool,
    pub body: String,
}

pub fn read(file: &str) -> Result<Vec<Line>> {
    ensure!(!file.contains(['\0', MARK]), "it is not text in UTF-8");
    let all: Vec<_> = file.trim_start_matches('\u{feff}').lines().collect();
    for directive in all.iter().map_while(|line| line.strip_prefix('#')?.split_once('=')) {
        let is_escape = directive.0.trim().eq_ignore_ascii_case("escape");
        ensure!(
            !is_escape || directive.1.trim() == "\\",
            "the directive `escape` is not supported"
        );
    }
    let mut rest = &all[..];
    let mut lines = Vec::new();
    while let Some(blanks) = rest.iter().position(|line| !is_blank(line)) {
        rest = &rest[blanks..];
        let number = all.len() - rest.len() + 1;
        let mut line = Line { number, text: join(&mut rest), documents: Vec::new() };
        let keyword = line.text.split_whitespace().next().unwrap_or_default().to_ascii_uppercase();
        if ["RUN", "COPY", "ADD"].contains(&&*keyword) {
            take_documents(&mut line, &mut rest)?;
        }
        if !line.text.is_empty() {
            lines.push(line);
        }
    }
    Ok(lines)
}

fn is_blank(line: &str) -> bool {
    line.trim().is_empty() || line.trim_start().starts_with('#')
}

fn join(rest: &mut &[&str]) -> String {
    let mut text = String::new();
    while let Some(line) = rest.split_off_first() {
        match line.trim_end().strip_suffix('\\') {
            _ if is_blank(line) => {}
            Some(start) => text += start,
            None => {
                text += line;
                break;
            }
        }
    }
    // The parser would take a last backslash for one more continuation.
    text.trim().trim_end_matches('\\').into()
}

fn take_documents(line: &mut Line, rest: &mut &[&str]) -> Result<()> {
    let text = line.text.clone();
    let words = split(&text);
    let mut marks = Vec::new();
    for (index, &(start, word)) in words.iter().enumerate() {
        let digits = word.len() - word.trim_start_matches(|it: char| it.is_ascii_digit()).len();
        let Some(tail) = word[digits..].strip_prefix("<<") else { continue };
        let strips_tabs = tail.starts_with('-');
        let attached = &tail[usize::from(strips_tabs)..];
        let next = words.get(index + 1).map_or("", |(_, word)| word);
        let typed = if attached.is_empty() { next } else { attached };
        let name = typed.replace(['"', '\'', '\\'], "");
        if name.is_empty() || name.contains(['<', ')']) {
            continue;
        }
        let content = |line: &str| match strips_tabs {
            true => format!("{}\n", line.trim_start_matches('\t')),
            false => format!("{line}\n"),
        };
        match rest.iter().position(|line| content(line).trim_end_matches('\n') == name) {
            Some(len) => {
                let body = rest[..len].iter().map(|line| content(line)).collect();
                *rest = &rest[len + 1..];
                line.documents.push(HereDocument { expands: name == typed, name, body });
                marks.push(start + digits);
            }
            // As in `$(( a << b ))`.
            None if attached.is_empty() => {}
            None => bail!("line {}: no line {name:?} ends its here-document", line.number),
        }
    }
    for start in marks.into_iter().rev() {
        line.text.replace_range(start..start + "<<".len(), &MARK.to_string());
    }
    Ok(())
}
