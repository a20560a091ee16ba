//! What `docker login` left: in Docker's config file, or with a credential helper that it names.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{ErrorKind, Write};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, anyhow, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use coppice_api::reference::HUB_API;
use coppice_client::folders;
use coppice_rootfs::read_document;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::console::Console;

/// What Docker, and then Podman, keep a login to Docker Hub under.
const HUB_KEYS: [&str; 2] = ["https://index.docker.io/v1/", "docker.io"];

pub enum Credentials {
    /// A user's name and password, in base64.
    Basic(String),
    /// An OAuth refresh token.
    Identity(String),
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Config {
    auths: Option<BTreeMap<String, Option<Login>>>,
    cred_helpers: Option<BTreeMap<String, Option<String>>>,
    creds_store: Option<String>,
}

#[derive(Deserialize)]
struct Login {
    auth: Option<String>,
    username: Option<String>,
    password: Option<String>,
    identitytoken: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Answer {
    username: String,
    secret: String,
}

impl Credentials {
    pub fn find(host: &str, console: Console) -> Result<Option<Self>> {
        let folder = folders::from_env("DOCKER_CONFIG")
            .or_else(|| Some(folders::from_env("HOME")?.join(".docker")));
        let Some(path) = folder.map(|folder| folder.join("config.json")) else {
            return Ok(None);
        };
        let find = || match File::open(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            file => match read_document(file?)? {
                bytes if bytes.trim_ascii().is_empty() => Ok(None),
                bytes => parse::<Config>(&bytes)?.credentials(host, console),
            },
        };
        find().with_context(|| format!("cannot use {}", path.display()))
    }

    fn basic(user: &str, password: &str) -> Self {
        Self::Basic(BASE64_STANDARD.encode(format!("{user}:{password}")))
    }
}

impl Config {
    fn credentials(self, host: &str, console: Console) -> Result<Option<Credentials>> {
        let keys = if host == HUB_API { &[HUB_KEYS[0], HUB_KEYS[1], host][..] } else { &[host] };
        let login = entry(self.auths, keys);
        let helper = entry(self.cred_helpers, keys);
        let stored =
            || Some((login.as_ref().map_or(keys[0], |(key, _)| key).into(), self.creds_store?));
        let helper = helper.map(|(key, name)| (key, name.unwrap_or_default())).or_else(stored);
        if let Some((key, name)) = helper.filter(|(_, name)| !name.is_empty())
            && let Some(found) = ask_helper(&name, &key, console)?
        {
            return Ok(Some(found));
        }
        let Some((_, Some(login))) = login else {
            return Ok(None);
        };
        let given = |field: Option<String>| field.filter(|text| !text.is_empty());
        Ok(if let Some(token) = given(login.identitytoken) {
            Some(Credentials::Identity(token))
        } else if let Some(auth) = given(login.auth) {
            let pair = BASE64_STANDARD.decode(auth.replace(char::is_whitespace, "")).ok();
            let pair = pair.with_context(|| format!("the auth of {host} is not base64"))?;
            Some(Credentials::Basic(BASE64_STANDARD.encode(pair)))
        } else {
            let pair = given(login.username).zip(login.password);
            pair.map(|(user, password)| Credentials::basic(&user, &password))
        })
    }
}

/// The entry for a host with one of these names, whose key may be a whole address.
fn entry<T>(table: Option<BTreeMap<String, T>>, names: &[&str]) -> Option<(String, T)> {
    let mut table = table?;
    names.iter().find_map(|&name| table.remove_entry(name)).or_else(|| {
        table.into_iter().find(|(key, _)| {
            let bare = key.split_once("://").map_or(key.as_str(), |(_, rest)| rest);
            let found = bare.split('/').next().unwrap_or_default();
            names.iter().any(|name| found.eq_ignore_ascii_case(name))
        })
    })
}

fn ask_helper(name: &str, key: &str, console: Console) -> Result<Option<Credentials>> {
    ensure!(!name.contains('/'), "the credential helper {name:?} is a path, not a name");
    let program = format!("docker-credential-{name}");
    let mut command = Command::new(&program);
    command.arg("get").stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut child = command.spawn().with_context(|| format!("cannot run {program}"))?;
    // A helper that does not read its input still answers, or fails by its status.
    let _ = child.stdin.take().map(|mut input| input.write_all(key.as_bytes()));
    let mut output = Ok(Vec::new());
    (console.during)(&format!("waiting for {program}"), &mut || {
        output = child.stdout.take().context("no pipe").and_then(read_document);
    });
    let status = child.wait();
    let output = output.with_context(|| format!("the answer of {program}"))?;
    let status = status?;
    if !status.success() {
        let said = String::from_utf8_lossy(&output);
        if said.contains("credentials not found") {
            return Ok(None);
        }
        bail!("{program} failed ({status}): {:.200}", said.trim());
    }
    let Answer { username, secret } =
        parse(&output).with_context(|| format!("the answer of {program}"))?;
    Ok(match username.as_str() {
        _ if secret.is_empty() => None,
        "<token>" => Some(Credentials::Identity(secret)),
        user => Some(Credentials::basic(user, &secret)),
    })
}

/// The parser's own message could quote a secret, so only the place is told.
pub fn parse<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    serde_json::from_slice(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes)).map_err(
        |error| {
            anyhow!("its JSON is not valid at line {}, column {}", error.line(), error.column())
        },
    )
}
