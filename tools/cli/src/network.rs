//! `network`: what a sandbox may reach.

use anyhow::{Result, bail, ensure};
use serde_json::{Value, json};

use crate::output::{Output, escape};
use crate::{monitor, sandbox};

const PRESETS: [&str; 2] = ["none", "open"];

pub fn run(out: Output, name: &str, rules: &[String], add: bool) -> Result<()> {
    let wanted = (!rules.is_empty()).then(|| policy(rules)).transpose()?;
    let closes = wanted.as_ref().is_some_and(|network| network == "none");
    ensure!(!(add && closes), "adding `none` would close nothing: leave out --add");
    let mut client = monitor::connect()?;
    let mut described = sandbox::describe(&mut client, name)?;
    if let Some(network) = wanted {
        let route = format!("{}/network", sandbox::route(sandbox::field(&described, "id")?));
        described =
            client.request("PUT", &route, Some(&json!({"network": network, "add": add})))?;
    }
    let network = &described["network"];
    let words = network.as_str().map_or_else(|| list(network), |preset| vec![preset]);
    out.result(&json!({"network": network}), words.iter().map(|word| escape(word.as_bytes())))
}

/// The API's form of the words that a user typed. The monitor judges each rule.
pub fn policy(rules: &[String]) -> Result<Value> {
    let rules: Vec<_> = rules.iter().map(|rule| rule.trim()).collect();
    let is_preset = |preset: &&str| rules.iter().any(|rule| rule.eq_ignore_ascii_case(preset));
    match PRESETS.into_iter().find(is_preset) {
        None => Ok(json!(rules)),
        Some(preset) if rules.len() == 1 => Ok(json!(preset)),
        // In a list it would pass for a host's name.
        Some(preset) => {
            bail!("the network {preset:?} goes with no other rule. In a list, '*' is all of `open`")
        }
    }
}

fn list(network: &Value) -> Vec<&str> {
    network.as_array().into_iter().flatten().filter_map(Value::as_str).collect()
}
