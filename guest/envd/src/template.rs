//! What a template that was built says of its sandboxes. It is in a file, and so in the template's snapshot.

use std::{fs, io};

use serde::{Deserialize, Serialize};

use crate::environment::{self, Variables};

const FILE: &str = "/run/coppice-envd.template.json";

#[derive(Default, Serialize, Deserialize)]
pub struct Template {
    /// For whom a request acts that names no user.
    pub user: Option<String>,
    /// Where processes and cells start. By default the user's home.
    pub cwd: Option<String>,
    /// These two are kept only for the templates that are built on this one.
    pub start: Option<String>,
    pub ready: Option<String>,
}

#[derive(Deserialize)]
struct Definition {
    #[serde(flatten)]
    template: Template,
    env: Variables,
}

pub fn read() -> io::Result<Template> {
    match fs::read(FILE) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Template::default()),
        text => Ok(serde_json::from_slice(&text?)?),
    }
}

/// Takes on the settings and the variables on stdin.
pub fn define() -> anyhow::Result<()> {
    let Definition { template, env } = serde_json::from_reader(io::stdin().lock())?;
    environment::extend(&serde_json::to_string(&env)?)?;
    Ok(fs::write(FILE, serde_json::to_vec(&template)?)?)
}
