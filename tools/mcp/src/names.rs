//! The model's names for the monitor's ids.

use anyhow::{Result, anyhow};

/// How many digits of an id make a name.
const ID_DIGITS: usize = 6;

pub struct Names {
    kind: &'static str,
    /// Each name with its id, oldest first.
    pub all: Vec<(String, String)>,
    /// Further ids that are shown by one of those names.
    aliases: Vec<(String, String)>,
    /// How many it has numbered; or `None` if another process must be able to make up the same.
    made_up: Option<u64>,
}

impl Names {
    /// Names that only this process knows.
    pub fn numbered(kind: &'static str) -> Self {
        Self { made_up: Some(0), ..Self::lasting(kind) }
    }

    /// Names that follow from the ids.
    pub fn lasting(kind: &'static str) -> Self {
        Self { kind, all: Vec::new(), aliases: Vec::new(), made_up: None }
    }

    pub fn id(&self, name: &str) -> Result<&str> {
        let found = self.all.iter().find(|(known, _)| known == name);
        found.map(|(_, id)| id.as_str()).ok_or_else(|| {
            let names: Vec<_> = self.all.iter().map(|(name, _)| name.as_str()).collect();
            anyhow!("there is no {} {name:?}. There are: {}", self.kind, names.join(", "))
        })
    }

    pub fn name(&self, id: Option<impl ToString>) -> Option<&str> {
        let id = id?.to_string();
        let mut all = self.all.iter().chain(&self.aliases);
        all.find(|(_, known)| id == *known).map(|(name, _)| name.as_str())
    }

    pub fn alias(&mut self, id: String, name: &str) {
        self.aliases.push((name.into(), id));
    }

    pub fn has(&self, name: &str) -> bool {
        self.all.iter().any(|(known, _)| known == name)
    }

    /// Adds `id` under the `wanted` name if that is free, or else under one that starts with `stem`.
    pub fn add(&mut self, id: String, wanted: Option<String>, stem: &str) -> String {
        let mut name = wanted.unwrap_or_default();
        while name.is_empty() || self.has(&name) {
            let short = format!("{stem}-{}", &id[id.len().saturating_sub(ID_DIGITS)..]);
            name = match &mut self.made_up {
                Some(count) => {
                    *count += 1;
                    format!("{stem}-{count}")
                }
                None if name != short => short,
                None => format!("{stem}-{id}"),
            };
        }
        self.all.push((name.clone(), id));
        name
    }
}
