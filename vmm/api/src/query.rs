//! What follows the `?` in the routes that have one. Each is read by `FromStr`, and written by
//! `Display`.

use std::ffi::OsString;
use std::fmt;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::str::FromStr;

use coppice_protocol::Selection;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, percent_encode};
use schemars::JsonSchema;

use crate::calls::Encoding;
use crate::error::{Error, Result, bad_request};
use crate::snapshots::Labels;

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
    /// What an archive leaves out, each as a line of a .gitignore in the folder. It may be repeated.
    #[schemars(with = "Option<Vec<String>>")]
    pub exclude: Vec<String>,
    /// An archive leaves out, and a mirror spares, what the folder's .gitignore files say.
    #[schemars(with = "Option<bool>")]
    pub gitignore: bool,
    /// Only for writing an archive: delete what it lacks, but for what is left out and every .git.
    #[schemars(with = "Option<bool>")]
    pub mirror: bool,
}

/// Which of a guest's files to describe or remove.
#[derive(Clone, Debug, Default, PartialEq, Eq, JsonSchema)]
pub struct PathQuery {
    /// Absolute, or relative to where a call starts.
    pub path: PathBuf,
    /// Who does it, as for a call.
    pub user: Option<String>,
    /// Only for removing: a folder goes with all that it holds.
    #[schemars(with = "Option<bool>")]
    pub recursive: bool,
}

/// Which sandboxes.
#[derive(Clone, Debug, Default, PartialEq, Eq, JsonSchema)]
pub struct SandboxQuery {
    /// Only those with this KEY=VALUE, or with this KEY at all. If it is repeated, with each.
    #[schemars(rename = "label", with = "Option<Vec<String>>")]
    pub labels: Vec<String>,
}

/// How to give a process's log.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, JsonSchema)]
pub struct LogsQuery {
    /// By default utf8.
    #[schemars(with = "Option<Encoding>")]
    pub encoding: Encoding,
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

/// One `NAME=VALUE` of a query.
struct Field<'a> {
    name: &'a str,
    value: Vec<u8>,
}

impl Field<'_> {
    fn text(&self) -> Result<String> {
        let wrong = |_| bad_request(format_args!("the query's {:?} is not UTF-8", self.name));
        str::from_utf8(&self.value).map(Into::into).map_err(wrong)
    }

    fn flag(&self) -> Result<bool> {
        let text = self.text()?;
        let wrong = |_| bad_request(format_args!("{} is true or false, not {text:?}", self.name));
        text.to_ascii_lowercase().parse().map_err(wrong)
    }

    fn path(self) -> PathBuf {
        OsString::from_vec(self.value).into()
    }

    fn unknown(&self) -> Error {
        bad_request(format_args!("the query has an unknown field {:?}", self.name))
    }
}

fn fields(query: &str) -> impl Iterator<Item = Field<'_>> {
    pairs(query).map(|pair| {
        let (name, value) = pair.split_once('=').unwrap_or((pair, ""));
        Field { name, value: percent_decode_str(&value.replace('+', " ")).collect() }
    })
}

fn check_has_path(path: &Path) -> Result<()> {
    if path.as_os_str().is_empty() { Err(bad_request("the query needs a path")) } else { Ok(()) }
}

fn write_place(f: &mut fmt::Formatter<'_>, path: &Path, user: Option<&str>) -> fmt::Result {
    write!(f, "path={}", escape(path.as_os_str().as_bytes()))?;
    user.iter().try_for_each(|user| write!(f, "&user={}", escape(user)))
}

impl FileQuery {
    /// Which of a folder's files it is about.
    pub fn selection(&self) -> Selection {
        Selection { exclude: self.exclude.clone(), gitignore: self.gitignore, mirror: self.mirror }
    }
}

impl FromStr for FileQuery {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut query = Self::default();
        for field in fields(text) {
            match field.name {
                "path" => query.path = field.path(),
                "user" => query.user = Some(field.text()?),
                "format" => query.archive = is_tar(&field.text()?)?,
                "mode" => query.mode = Some(octal(&field.text()?)?),
                "exclude" => query.exclude.push(field.text()?),
                "gitignore" => query.gitignore = field.flag()?,
                "mirror" => query.mirror = field.flag()?,
                _ => return Err(field.unknown()),
            }
        }
        if query.archive && query.mode.is_some() {
            return Err(bad_request("an archive has its own modes"));
        } else if !query.archive && query.selection() != Selection::default() {
            return Err(bad_request("exclude, gitignore and mirror go only with format=tar"));
        }
        check_has_path(&query.path).map(|()| query)
    }
}

fn is_tar(format: &str) -> Result<bool> {
    match format {
        "raw" | "tar" => Ok(format == "tar"),
        _ => Err(bad_request(format_args!("format is raw or tar, not {format:?}"))),
    }
}

fn octal(text: &str) -> Result<u32> {
    let mode = u32::from_str_radix(text, 8).ok().filter(|&mode| mode <= 0o7777);
    mode.ok_or_else(|| bad_request(format_args!("mode is octal, such as 755, not {text:?}")))
}

impl fmt::Display for FileQuery {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write_place(f, &self.path, self.user.as_deref())?;
        if let Some(mode) = self.mode {
            write!(f, "&mode={mode:o}")?;
        }
        self.exclude.iter().try_for_each(|pattern| write!(f, "&exclude={}", escape(pattern)))?;
        f.write_str(if self.gitignore { "&gitignore=true" } else { "" })?;
        f.write_str(if self.mirror { "&mirror=true" } else { "" })?;
        f.write_str(if self.archive { "&format=tar" } else { "" })
    }
}

impl FromStr for PathQuery {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut query = Self::default();
        for field in fields(text) {
            match field.name {
                "path" => query.path = field.path(),
                "user" => query.user = Some(field.text()?),
                "recursive" => query.recursive = field.flag()?,
                _ => return Err(field.unknown()),
            }
        }
        check_has_path(&query.path).map(|()| query)
    }
}

impl fmt::Display for PathQuery {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write_place(f, &self.path, self.user.as_deref())?;
        f.write_str(if self.recursive { "&recursive=true" } else { "" })
    }
}

impl SandboxQuery {
    /// Whether a sandbox with these labels is one of them.
    pub fn admits(&self, labels: &Labels) -> bool {
        self.labels.iter().all(|wanted| {
            // A key may have an `=` of its own.
            labels.iter().any(|(key, value)| match wanted.strip_prefix(key) {
                Some(rest) => rest.is_empty() || rest.strip_prefix('=') == Some(value),
                None => false,
            })
        })
    }
}

impl FromStr for SandboxQuery {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let label = |field: Field<'_>| match field.name {
            "label" => field.text(),
            _ => Err(field.unknown()),
        };
        Ok(Self { labels: fields(text).map(label).collect::<Result<_>>()? })
    }
}

impl fmt::Display for SandboxQuery {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let labels = self.labels.iter().map(|label| format!("label={}", escape(label)));
        f.write_str(&labels.collect::<Vec<_>>().join("&"))
    }
}

impl FromStr for LogsQuery {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text {
            "" | "encoding=utf8" => Ok(Self { encoding: Encoding::Utf8 }),
            "encoding=base64" => Ok(Self { encoding: Encoding::Base64 }),
            _ => Err(bad_request(format_args!("the query takes encoding=base64, not {text:?}"))),
        }
    }
}

impl fmt::Display for LogsQuery {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("encoding=")?;
        serde::Serialize::serialize(&self.encoding, f)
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
            texts: Vec<String>,
        ) {
            let path = PathBuf::from(OsString::from_vec(path));
            let place = PathQuery { path: path.clone(), user: name.clone(), recursive: flag };
            prop_assert_eq!(place.to_string().parse::<PathQuery>()?, place);
            let sandboxes = SandboxQuery { labels: texts.clone() };
            prop_assert_eq!(sandboxes.to_string().parse::<SandboxQuery>()?, sandboxes);
            let archive = mode.is_none();
            let exclude = if archive { texts } else { Vec::new() };
            let gitignore = archive && flag;
            let mirror = archive && !flag;
            let user = name.clone();
            let file = FileQuery { path, user, archive, mode, exclude, gitignore, mirror };
            prop_assert_eq!(file.to_string().parse::<FileQuery>()?, file);
            let audit = AuditQuery { sandbox: name, limit };
            prop_assert_eq!(audit.to_string().parse::<AuditQuery>()?, audit);
            let tool = ToolQuery { fork: flag, encoding: Encoding::Base64 };
            prop_assert_eq!(tool.to_string().parse::<ToolQuery>()?, tool);
        }
    }
}
