//! An instruction's flags, or a mount's fields. One that nothing takes is refused by name.

use anyhow::{Context, Result, bail};
use parse_dockerfile::Flag;

use crate::image::dockerfile::words::{Variables, expand};

pub struct Flags(Vec<(String, String)>);

impl Flags {
    pub fn new(flags: &[Flag], variables: &Variables) -> Result<Self> {
        let pair = |flag: &Flag| {
            let value = flag.value.as_ref().map_or("true", |value| &value.value);
            Ok((flag.name.value.to_ascii_lowercase(), expand(value, variables)?))
        };
        flags.iter().map(pair).collect::<Result<_>>().map(Self)
    }

    pub fn of_mount(fields: &str) -> Self {
        let pair = |field: &str| {
            let (name, value) = field.split_once('=').unwrap_or((field, "true"));
            let name = match &*name.to_ascii_lowercase() {
                "dst" | "destination" => "target".into(),
                "src" => "source".into(),
                "readonly" => "ro".into(),
                "readwrite" => "rw".into(),
                name => name.to_owned(),
            };
            (name, value.into())
        };
        Self(fields.split(',').map(pair).collect())
    }

    pub fn take(&mut self, name: &str) -> Option<String> {
        let index = self.0.iter().position(|(own, _)| own == name)?;
        Some(self.0.remove(index).1)
    }

    pub fn take_mode(&mut self, name: &str) -> Result<Option<u32>> {
        let octal = |text: String| {
            let mode = u32::from_str_radix(&text, 8).ok().filter(|&mode| mode <= 0o7777);
            mode.with_context(|| format!("{name} is octal, such as 755, not {text:?}"))
        };
        self.take(name).map(octal).transpose()
    }

    pub fn finish(self) -> Result<()> {
        match self.0.first() {
            Some((name, _)) => bail!("the option `{name}` is not supported here"),
            None => Ok(()),
        }
    }
}
