//! `network`: what a sandbox may reach.

use anyhow::{Result, ensure};
use coppice_api::routes::{GET_SANDBOX, SET_NETWORK};
use coppice_api::{Network, NetworkRequest};
use serde_json::json;

use crate::flags::network_rules;
use crate::monitor;
use crate::output::{Output, escape};

pub fn run(out: Output, name: &str, rules: &[String], add: bool) -> Result<()> {
    let wanted = network_rules(rules)?;
    let closes = wanted == Some(Network::Word("none".into()));
    ensure!(!(add && closes), "adding `none` would close nothing: leave out --add");
    let mut client = monitor::connect()?;
    let sandbox = match wanted {
        None => client.call(GET_SANDBOX.at([name]), &()),
        Some(network) => {
            client.call(SET_NETWORK.at([name]), &NetworkRequest { network, add: Some(add) })
        }
    };
    let network = sandbox?.network;
    let words = match &network {
        Network::Word(preset) => std::slice::from_ref(preset),
        Network::List(rules) => rules,
    };
    out.result(&json!({"network": network}), words.iter().map(|word| escape(word.as_bytes())))
}
