//! A sandbox's id as the world sees it, which has its tenant in it, so that a URL is enough to find it.

use std::fmt;
use std::str::FromStr;

use coppice_api::{BadId, SandboxId};

use crate::config::{DEFAULT_TENANT, tenant_name};

const ID_LENGTH: usize = "sb-0123456789abcdef".len();

/// `ID-TENANT`, or for the default tenant only `ID`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Address {
    pub sandbox: SandboxId,
    pub tenant: String,
}

impl Address {
    /// The port and the address in a host name of the form `PORT-ADDRESS.DOMAIN`.
    pub fn of_host(host: &str) -> Option<(u16, Self)> {
        let (port, address) = host.split_once('.')?.0.split_once('-')?;
        Some((port.parse().ok()?, address.parse().ok()?))
    }
}

impl FromStr for Address {
    type Err = BadId;

    fn from_str(text: &str) -> Result<Self, BadId> {
        let (id, rest) = text.split_at_checked(ID_LENGTH).ok_or(BadId)?;
        let tenant =
            if rest.is_empty() { DEFAULT_TENANT } else { rest.strip_prefix('-').ok_or(BadId)? };
        let sandbox = id.to_ascii_lowercase().parse()?;
        Ok(Self { sandbox, tenant: tenant_name(tenant).map_err(|_| BadId)? })
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.tenant.as_str() {
            DEFAULT_TENANT => self.sandbox.fmt(f),
            tenant => write!(f, "{}-{tenant}", self.sandbox),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default()
        })]

        #[test]
        fn a_host_name_gives_its_parts_back_in_any_case(
            port: u16,
            bits: u64,
            tenant in "default|[a-z0-9]{1,15}(-[a-z0-9]{1,15})?",
        ) {
            let address = Address { sandbox: SandboxId::from_bits(bits), tenant };
            let host = format!("{port}-{address}.example.com:443");
            prop_assert_eq!(Address::of_host(&host.to_uppercase()), Some((port, address)));
        }

        #[test]
        fn no_tenant_leaves_its_folder(rest in "[-./a-zé]{0,8}") {
            if let Ok(address) = format!("sb-0123456789abcdef{rest}").parse::<Address>() {
                prop_assert!(!address.tenant.is_empty() && !address.tenant.contains(['.', '/']));
            }
        }
    }
}
