//! The policy: a TOML file that says which tools there are, and what each may do.

use std::collections::BTreeMap;
use std::ops::{Range, RangeInclusive};
use std::path::{Component, Path, PathBuf};
use std::time::Duration;

use coppice_api::Tier;
use coppice_wasm_wire::Origin;
use serde::Deserialize;
use toml::Spanned;

const MAX_NAME: usize = 64;
const DAY_MS: u64 = 24 * 3600 * 1000;

pub struct Policy {
    pub tools: BTreeMap<String, Tool>,
}

pub struct Process {
    pub argv: Vec<String>,
    pub network: bool,
    pub halt_on_denial: bool,
    pub cpus: Option<f64>,
    pub processes: Option<u32>,
}

pub struct Wasm {
    pub module: String,
    pub args: Vec<String>,
    pub stateful: bool,
    pub fuel: Option<u64>,
    pub http: Vec<Origin>,
    pub precise_clocks: bool,
}

pub struct Tool {
    pub program: Program,
    pub timeout: Option<Duration>,
    pub memory_mib: u64,
    pub output_bytes: u64,
    pub read: Vec<String>,
    pub write: Vec<String>,
    pub env: BTreeMap<String, String>,
    pub atomic: bool,
    pub fork: bool,
}

pub enum Program {
    Wasm(Wasm),
    Process(Process),
}

type Key<T> = Option<Spanned<T>>;
type List = Key<Vec<Spanned<String>>>;
/// Where in the text, and what is wrong there.
type Checked<T> = Result<T, (Range<usize>, String)>;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    #[serde(default)]
    tools: BTreeMap<Spanned<String>, Entry>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Entry {
    tier: Spanned<Tier>,
    timeout_ms: Key<u64>,
    memory_mib: Key<u64>,
    output_bytes: Key<u64>,
    read: List,
    write: List,
    env: Option<BTreeMap<Spanned<String>, Spanned<String>>>,
    atomic: Option<bool>,
    fork: Option<bool>,

    module: Key<String>,
    args: List,
    stateful: Key<bool>,
    fuel: Key<u64>,
    http: List,
    precise_clocks: Key<bool>,

    argv: List,
    network: Key<bool>,
    halt_on_denial: Key<bool>,
    cpus: Key<f64>,
    processes: Key<u32>,
}

impl Policy {
    /// An error begins with its line.
    pub fn parse(bytes: &[u8]) -> Result<Self, String> {
        let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
        Self::check(bytes).map_err(|(span, why)| {
            let before = bytes.iter().take(span.start);
            format!("line {}: {why}", before.filter(|&&byte| byte == b'\n').count() + 1)
        })
    }

    fn check(bytes: &[u8]) -> Checked<Self> {
        let text = str::from_utf8(bytes)
            .map_err(|error| (error.valid_up_to()..bytes.len(), "it is not UTF-8".into()))?;
        let File { tools: entries } = toml::from_str(text)
            .map_err(|error| (error.span().unwrap_or_default(), error.message().into()))?;
        let mut tools = BTreeMap::new();
        for (name, entry) in &entries {
            let plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_".contains(&byte);
            let text = name.get_ref();
            if !(1..=MAX_NAME).contains(&text.len()) || !text.bytes().all(plain) {
                return wrong(name, format!("a name has 1 to {MAX_NAME} letters, digits, - and _"));
            }
            tools.insert(text.clone(), entry.tool()?);
        }
        // Precompiled code is native, and runs with all of the runner's rights.
        let mut writers = BTreeMap::new();
        for (name, tool) in tools.iter().rev() {
            writers.extend(tool.write.iter().map(|folder| (Path::new(folder), name)));
        }
        for module in entries.values().filter_map(|entry| entry.module.as_ref()) {
            let path = absolute(module)?;
            if path.ends_with(".cwasm")
                && !Path::new(&path).starts_with("/run/coppice")
                && let Some(name) =
                    Path::new(&path).ancestors().find_map(|above| writers.get(above))
            {
                return wrong(
                    module,
                    format!("{path} is native code, which `{name}` could rewrite"),
                );
            }
        }
        Ok(Self { tools })
    }
}

impl Entry {
    fn tool(&self) -> Checked<Tool> {
        let variable = |(name, value): (&Spanned<String>, _)| {
            if name.get_ref().is_empty() || name.get_ref().contains('=') {
                return wrong(name, "a variable needs a name, with no `=` in it");
            }
            Ok((text(name)?, text(value)?))
        };
        Ok(Tool {
            program: match self.tier.get_ref() {
                Tier::Wasm => Program::Wasm(self.wasm()?),
                Tier::Process => Program::Process(self.process()?),
            },
            timeout: within("timeout_ms", &self.timeout_ms, 1..=DAY_MS)?.map(Duration::from_millis),
            memory_mib: within("memory_mib", &self.memory_mib, 1..=1 << 20)?.unwrap_or(128),
            output_bytes: within("output_bytes", &self.output_bytes, 1..=7 << 20)?
                .unwrap_or(1 << 20),
            read: each(&self.read, absolute)?,
            write: each(&self.write, absolute)?,
            env: self.env.iter().flatten().map(variable).collect::<Checked<_>>()?,
            atomic: self.atomic.unwrap_or_default(),
            fork: self.fork.unwrap_or_default(),
        })
    }

    fn wasm(&self) -> Checked<Wasm> {
        let only = "is only for the process tier";
        forbid(&self.argv, format_args!("`argv` {only}: give `module` and `args`"))?;
        forbid(&self.network, format_args!("`network` {only}: list servers in `http`"))?;
        forbid(
            &self.halt_on_denial,
            format_args!("`halt_on_denial` {only}: Wasm is always halted"),
        )?;
        forbid(&self.cpus, format_args!("`cpus` {only}"))?;
        forbid(&self.processes, format_args!("`processes` {only}"))?;
        let Some(module) = &self.module else {
            return wrong(&self.tier, "the wasm tier needs a `module`");
        };
        Ok(Wasm {
            module: absolute(module)?,
            args: each(&self.args, text)?,
            stateful: is_set(&self.stateful),
            fuel: within("fuel", &self.fuel, 1..=i64::MAX.cast_unsigned())?,
            http: each(&self.http, origin)?,
            precise_clocks: is_set(&self.precise_clocks),
        })
    }

    fn process(&self) -> Checked<Process> {
        let only = "is only for the wasm tier";
        let cannot = "cannot be enforced on the process tier";
        forbid(&self.module, format_args!("`module` {only}: give `argv`"))?;
        forbid(&self.args, format_args!("`args` {only}: give `argv`"))?;
        forbid(&self.stateful, format_args!("`stateful` {only}"))?;
        forbid(&self.fuel, format_args!("`fuel` {cannot}"))?;
        forbid(&self.precise_clocks, format_args!("`precise_clocks` {cannot}"))?;
        forbid(&self.http, format_args!("`http` {cannot}, which has all the `network` or none"))?;
        let argv = each(&self.argv, text)?;
        if argv.is_empty() {
            return wrong(&self.tier, "the process tier needs an `argv`");
        }
        Ok(Process {
            argv,
            network: is_set(&self.network),
            halt_on_denial: is_set(&self.halt_on_denial),
            cpus: within("cpus", &self.cpus, 0.01..=32.0)?,
            processes: within("processes", &self.processes, 1..=1 << 20)?,
        })
    }
}

fn wrong<T, U>(place: &Spanned<T>, why: impl ToString) -> Checked<U> {
    Err((place.span(), why.to_string()))
}

fn forbid<T>(key: &Key<T>, why: std::fmt::Arguments) -> Checked<()> {
    key.as_ref().map_or(Ok(()), |key| wrong(key, why))
}

fn is_set(key: &Key<bool>) -> bool {
    key.as_ref().is_some_and(|key| *key.get_ref())
}

fn each<T>(list: &List, check: fn(&Spanned<String>) -> Checked<T>) -> Checked<Vec<T>> {
    list.iter().flat_map(Spanned::get_ref).map(check).collect()
}

fn within<T>(name: &str, key: &Key<T>, range: RangeInclusive<T>) -> Checked<Option<T>>
where
    T: Copy + PartialOrd + std::fmt::Display,
{
    match key {
        Some(key) if !range.contains(key.get_ref()) => {
            wrong(key, format_args!("`{name}` is from {} to {}", range.start(), range.end()))
        }
        key => Ok(key.as_ref().map(|key| *key.get_ref())),
    }
}

fn text(value: &Spanned<String>) -> Checked<String> {
    if value.get_ref().contains('\0') {
        return wrong(value, "a NUL cannot be passed to a tool");
    }
    Ok(value.get_ref().clone())
}

/// A path in the guest, in the one spelling that prefixes can be compared in.
fn absolute(value: &Spanned<String>) -> Checked<String> {
    let path = PathBuf::from(text(value)?);
    if !path.is_absolute() || path.components().any(|part| part == Component::ParentDir) {
        return wrong(value, format_args!("{path:?} must be an absolute path with no `..`"));
    }
    Ok(path.components().collect::<PathBuf>().display().to_string())
}

/// `[http[s]://]HOST[:PORT][/]`, which is `https` unless it says otherwise.
fn origin(value: &Spanned<String>) -> Checked<Origin> {
    let parse = |text: &str| {
        let (tls, server) = match text.split_once("://") {
            None => (true, text),
            Some((scheme @ ("http" | "https"), server)) => (scheme == "https", server),
            Some(_) => return None,
        };
        let server = server.strip_suffix('/').unwrap_or(server);
        let (host, port) = match server.rsplit_once(':').filter(|_| !server.ends_with(']')) {
            Some((host, port)) => (host, port.parse().ok().filter(|&port| port > 0)?),
            None => (server, if tls { 443 } else { 80 }),
        };
        let is_host = match host.strip_prefix('[').and_then(|host| host.strip_suffix(']')) {
            Some(address) => address.parse::<std::net::Ipv6Addr>().is_ok(),
            None => host.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte)),
        };
        (is_host && !host.is_empty()).then(|| Origin { tls, host: host.into(), port })
    };
    let why = "is not a server such as \"example.com\" or \"http://localhost:8080\"";
    parse(&value.get_ref().to_ascii_lowercase())
        .map_or_else(|| wrong(value, format_args!("{:?} {why}", value.get_ref())), Ok)
}

#[cfg(test)]
mod tests;
