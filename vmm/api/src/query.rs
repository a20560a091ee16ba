//! What follows the `?` in the routes that have one. Each is read by `FromStr`, and written by
//! `Display`.

use std::ffi::OsString;
use std::fmt;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::PathBuf;
use std::str::FromStr;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, percent_encode};
use schemars::JsonSchema;

use crate::calls::Encoding;
use crate::error::{Error, Result, bad_request};

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

/// Percent-encodes text, so that it is exactly one segment of a path or one value of a query.
pub fn escape(text: impl AsRef<[u8]>) -> String {
    percent_encode(text.as_ref(), ESCAPED).to_string()
}

/// Which of a guest's files.
#[derive(Clone, Debug, Default, PartialEq, Eq, JsonSchema)]
pub struct FileQuery {
    /// Absolute, or relative to where a call starts.
    pub path: PathBuf,
    /// Who reads or writes it, as for a call.
    pub user: Option<String>,
    /// With tar, any file or folder as an archive. By default raw.
    #[schemars(rename = "format", with = "Option<String>", extend("enum" = ["raw", "tar"]))]
    pub archive: bool,
    /// In octal, and only for writing one file. By default the old file's, or 644.
    #[schemars(with = "Option<String>", pattern("^[0-7]+$"))]
    pub mode: Option<u32>,
}

/// How to call a tool.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, JsonSchema)]
pub struct ToolQuery {
    /// Run it in a throwaway fork.
    #[schemars(with = "Option<bool>")]
    pub fork: bool,
    /// Of stdout and stderr. By default utf8.
    #[schemars(with = "Option<Encoding>")]
    pub encoding: Encoding,
}

/// Which lines of the audit log.
#[derive(Clone, Debug, Default, PartialEq, Eq, JsonSchema)]
pub struct AuditQuery {
    /// An id or a name, even of one that is deleted.
    pub sandbox: Option<String>,
    /// The most lines. By default 1000.
    #[schemars(range(max = 10_000))]
    pub limit: Option<usize>,
}

fn pairs(query: &str) -> impl Iterator<Item = &str> {
    query.split('&').filter(|pair| !pair.is_empty())
}

impl FromStr for FileQuery {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut query = Self::default();
        for pair in pairs(text) {
            let (name, value) = pair.split_once('=').unwrap_or((pair, ""));
            query.set(name, percent_decode_str(&value.replace('+', " ")).collect())?;
        }
        if query.archive && query.mode.is_some() {
            return Err(bad_request("an archive has its own modes"));
        }
        if query.path.as_os_str().is_empty() {
            return Err(bad_request("the query needs a path"));
        }
        Ok(query)
    }
}

impl FileQuery {
    fn set(&mut self, name: &str, value: Vec<u8>) -> Result<()> {
        if name == "path" {
            self.path = OsString::from_vec(value).into();
            return Ok(());
        }
        let value = str::from_utf8(&value)
            .map_err(|_| bad_request(format_args!("the query's {name:?} is not UTF-8")))?;
        match (name, value) {
            ("user", _) => self.user = Some(value.into()),
            ("format", "raw" | "tar") => self.archive = value == "tar",
            ("format", _) => {
                return Err(bad_request(format_args!("format is raw or tar, not {value:?}")));
            }
            ("mode", _) => {
                let mode = u32::from_str_radix(value, 8).ok().filter(|&mode| mode <= 0o7777);
                let wrong =
                    || bad_request(format_args!("mode is octal, such as 755, not {value:?}"));
                self.mode = Some(mode.ok_or_else(wrong)?);
            }
            _ => return Err(bad_request(format_args!("the query has an unknown field {name:?}"))),
        }
        Ok(())
    }
}

impl fmt::Display for FileQuery {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "path={}", escape(self.path.as_os_str().as_bytes()))?;
        if let Some(user) = &self.user {
            write!(f, "&user={}", escape(user))?;
        }
        if let Some(mode) = self.mode {
            write!(f, "&mode={mode:o}")?;
        }
        f.write_str(if self.archive { "&format=tar" } else { "" })
    }
}

impl FromStr for ToolQuery {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut query = Self::default();
        for pair in pairs(text) {
            match pair {
                "fork=false" | "encoding=utf8" => {}
                "fork=true" => query.fork = true,
                "encoding=base64" => query.encoding = Encoding::Base64,
                _ => {
                    let known = "fork=true and encoding=base64";
                    return Err(bad_request(format_args!("the query takes {known}, not {pair:?}")));
                }
            }
        }
        Ok(query)
    }
}

impl fmt::Display for ToolQuery {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "fork={}&encoding=", self.fork)?;
        serde::Serialize::serialize(&self.encoding, f)
    }
}

impl FromStr for AuditQuery {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut query = Self::default();
        for pair in pairs(text) {
            match pair.split_once('=') {
                Some(("sandbox", id)) => {
                    query.sandbox = Some(percent_decode_str(id).decode_utf8_lossy().into());
                }
                Some(("limit", lines)) => {
                    let why = format_args!("the limit is a number of lines, not {lines:?}");
                    query.limit = Some(lines.parse().map_err(|_| bad_request(why))?);
                }
                _ => {
                    let why = format_args!("the query takes sandbox and limit, not {pair:?}");
                    return Err(bad_request(why));
                }
            }
        }
        Ok(query)
    }
}

impl fmt::Display for AuditQuery {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sandbox = self.sandbox.iter().map(|id| format!("sandbox={}", escape(id)));
        let limit = self.limit.iter().map(|lines| format!("limit={lines}"));
        f.write_str(&sandbox.chain(limit).collect::<Vec<_>>().join("&"))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn text_cannot_break_out_of_its_segment() {
        assert_eq!(escape("web-1.a_b"), "web-1.a_b");
        assert_eq!(escape("a/b c?%\r\né"), "a%2Fb%20c%3F%25%0D%0A%C3%A9");
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default()
        })]

        #[test]
        fn a_query_reads_as_it_was_written(
            path in prop::collection::vec(any::<u8>(), 1..20),
            name: Option<String>,
            mode in prop::option::of(0..=0o7777_u32),
            limit: Option<usize>,
            flag: bool,
        ) {
            let path = OsString::from_vec(path).into();
            let file = FileQuery { path, user: name.clone(), archive: flag && mode.is_none(), mode };
            prop_assert_eq!(file.to_string().parse::<FileQuery>()?, file);
            let audit = AuditQuery { sandbox: name, limit };
            prop_assert_eq!(audit.to_string().parse::<AuditQuery>()?, audit);
            let tool = ToolQuery { fork: flag, encoding: Encoding::Base64 };
            prop_assert_eq!(tool.to_string().parse::<ToolQuery>()?, tool);
        }
    }
}
