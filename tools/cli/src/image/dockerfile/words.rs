//! Quotes and variables, as a Dockerfile has them outside its commands.

use std::collections::BTreeMap;
use std::iter::Peekable;
use std::str::Chars;

use anyhow::{Context, Result, bail, ensure};

pub type Variables = BTreeMap<String, String>;

/// `ENV A=$A$A`, forty times over, would be a terabyte.
const LONGEST_VALUE: usize = 1 << 20;
const DEEPEST: usize = 32;

/// At the spaces that are not quoted. Each word comes as it was typed, after its offset.
pub fn split(text: &str) -> Vec<(usize, &str)> {
    let mut words = Vec::new();
    let mut start = 0;
    let mut quote = None;
    let mut is_escaped = false;
    for (offset, character) in text.char_indices() {
        match character {
            _ if std::mem::take(&mut is_escaped) => {}
            '\\' if quote != Some('\'') => is_escaped = true,
            '"' | '\'' if quote.is_none() => quote = Some(character),
            _ if quote == Some(character) => quote = None,
            ' ' | '\t' if quote.is_none() => {
                words.push((start, &text[start..offset]));
                start = offset + 1;
            }
            _ => {}
        }
    }
    words.push((start, &text[start..]));
    words.retain(|(_, word)| !word.is_empty());
    words
}

/// Takes away quotes and backslashes, and replaces variables.
pub fn expand(word: &str, variables: &Variables) -> Result<String> {
    Lexer { rest: word.chars().peekable(), variables, depth: 0 }.word(None)
}

/// Only replaces variables, as in a here-document.
pub fn expand_text(text: &str, variables: &Variables) -> Result<String> {
    Lexer { rest: text.chars().peekable(), variables, depth: 0 }.quoted(None)
}

struct Lexer<'a> {
    rest: Peekable<Chars<'a>>,
    variables: &'a Variables,
    depth: usize,
}

impl Lexer<'_> {
    fn word(&mut self, end: Option<char>) -> Result<String> {
        let mut word = String::new();
        while let Some(character) = self.next_before(end, &word)? {
            match character {
                '\\' => word.extend(self.rest.next()),
                '\'' => {
                    while let Some(character) = self.next_before(Some('\''), &word)? {
                        word.push(character);
                    }
                }
                '"' => word += &self.quoted(Some('"'))?,
                '$' => word += &self.variable()?,
                _ => word.push(character),
            }
        }
        Ok(word)
    }

    fn quoted(&mut self, end: Option<char>) -> Result<String> {
        let mut text = String::new();
        while let Some(character) = self.next_before(end, &text)? {
            let is_special = |next: &char| matches!(next, '$' | '\\') || Some(*next) == end;
            match character {
                '\\' => text.push(self.rest.next_if(is_special).unwrap_or('\\')),
                '$' => text += &self.variable()?,
                _ => text.push(character),
            }
        }
        Ok(text)
    }

    /// `None` at `end`, which must come.
    fn next_before(&mut self, end: Option<char>, so_far: &str) -> Result<Option<char>> {
        ensure!(so_far.len() <= LONGEST_VALUE, "a value is over 1 MiB");
        match (self.rest.next(), end) {
            (None, Some(end)) => bail!("a closing {end} is missing"),
            (next, _) => Ok(next.filter(|_| next != end)),
        }
    }

    fn variable(&mut self) -> Result<String> {
        let is_braced = self.rest.next_if_eq(&'{').is_some();
        let next_of_name = || self.rest.next_if(|&next| next.is_alphanumeric() || next == '_');
        let name: String = std::iter::from_fn(next_of_name).collect();
        let value = self.variables.get(&name).cloned();
        if !is_braced && name.is_empty() {
            return Ok("$".into());
        } else if !is_braced || self.rest.next_if_eq(&'}').is_some() {
            return Ok(value.unwrap_or_default());
        }
        let needs_content = self.rest.next_if_eq(&':').is_some();
        let value = value.filter(|value| !(needs_content && value.is_empty()));
        let operator = self.rest.next().context("a closing } is missing")?;
        self.depth += 1;
        ensure!(self.depth <= DEEPEST, "variables are nested over {DEEPEST} deep");
        let word = self.word(Some('}'))?;
        self.depth -= 1;
        match operator {
            '-' => Ok(value.unwrap_or(word)),
            '+' => Ok(value.map(|_| word).unwrap_or_default()),
            '?' => value.with_context(|| format!("{name} is not set: {word}")),
            _ => bail!("`${{{name}{operator}…}}` is not supported"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_word_expands_as_in_a_shell() {
        let variables = Variables::from([("A".into(), "a b".into()), ("E".into(), String::new())]);
        for (word, expanded) in [
            (r#"$A/'$A'/"${A}\$\n"\$$"#, r"a b/$A/a b$\n$$"),
            ("${E:-x}${E-y}${U-${A}}", "xa b"),
            ("${A:+set}${E:+x}${E+y}$U", "sety"),
        ] {
            assert_eq!(expand(word, &variables).unwrap(), expanded);
        }
        for word in ["'a", "\"a", "${A", "${U:?why}", "${A#a}", &"${U-".repeat(9999)] {
            assert!(expand(word, &variables).is_err(), "{word}");
        }
        assert_eq!(expand_text(r#"'$A' "\$A" \n"#, &variables).unwrap(), r#"'a b' "$A" \n"#);
    }
}
