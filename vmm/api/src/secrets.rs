//! Secrets, which a sandbox can use and cannot read.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// A secret's value, and where it may be sent.
// It has no `Debug`, so that no log can show it.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SecretRequest {
    /// Up to 8 KiB of what an HTTP header can hold.
    pub value: String,
    /// Each is `example.com`, `*.example.com` or `localhost`, with or without `:PORT`.
    #[schemars(length(min = 1, max = 32))]
    pub hosts: Vec<String>,
    /// The certificates, in PEM, that those hosts' must lead to. By default the host's own.
    pub ca: Option<String>,
}

/// A secret, without its value.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Secret")]
pub struct SecretInfo {
    /// Its name, and that of the variable which holds its placeholder.
    pub name: String,
    /// Where it may be sent.
    pub hosts: Vec<String>,
    /// What a guest sends in its place.
    pub placeholder: String,
}

/// Every secret.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Secrets {
    /// By name.
    pub secrets: Vec<SecretInfo>,
}
