//! The ids of snapshots, sandboxes and leases.

use std::fmt;
use std::hash::{BuildHasher, RandomState};
use std::str::FromStr;

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// Text that is not an id.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("not an id")]
pub struct BadId;

macro_rules! id {
    ($(#[$doc:meta])* $name:ident, $prefix:literal) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, JsonSchema)]
        #[schemars(extend("pattern" = concat!("^", $prefix, "[0-9a-f]{16}$")))]
        pub struct $name(#[schemars(with = "String")] u64);

        impl $name {
            /// What the text of every such id starts with.
            pub const PREFIX: &str = $prefix;

            /// An id that is the same wherever these bits are.
            pub fn from_bits(bits: u64) -> Self {
                Self(bits)
            }

            /// Its 64 bits.
            pub fn bits(self) -> u64 {
                self.0
            }

            /// A new id. They are random, so that those of different processes do not clash.
            pub fn random() -> Self {
                Self(RandomState::new().hash_one(()))
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, "{}{:016x}", $prefix, self.0)
            }
        }

        impl FromStr for $name {
            type Err = BadId;

            fn from_str(text: &str) -> Result<Self, BadId> {
                let digits = text.strip_prefix($prefix).filter(|digits| digits.len() == 16);
                u64::from_str_radix(digits.ok_or(BadId)?, 16).map(Self).map_err(|_| BadId)
            }
        }

        impl<'de> Deserialize<'de> for $name {
            fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
                String::deserialize(from)?.parse().map_err(serde::de::Error::custom)
            }
        }

        impl Serialize for $name {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }
    };
}

id!(
    /// A snapshot's id.
    SnapshotId,
    "sn-"
);
id!(
    /// A sandbox's id.
    SandboxId,
    "sb-"
);
id!(
    /// The id of a lease on sandboxes.
    LeaseId,
    "ls-"
);
