//! The id of a snapshot's contents.

use std::fmt;
use std::hash::{BuildHasher, RandomState};
use std::str::FromStr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::error::{Error, ErrorKind};

/// Names what a snapshot holds, in any store, whichever layers that is put together from.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema,
)]
#[serde(into = "String", try_from = "String")]
#[schemars(extend("pattern" = "^[0-9a-f]{32}$"))]
pub struct LayerId(pub u128);

impl LayerId {
    /// A new id.
    pub fn random() -> Self {
        let keys = RandomState::new();
        Self(u128::from(keys.hash_one(0)) << 64 | u128::from(keys.hash_one(1)))
    }
}

impl fmt::Display for LayerId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:032x}", self.0)
    }
}

impl FromStr for LayerId {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let id = u128::from_str_radix(text, 16).map(Self).ok().filter(|id| id.to_string() == text);
        id.ok_or_else(|| {
            ErrorKind::BadRequest
                .because(format_args!("{text:.80?} is not a layer's id, which is 32 hex digits"))
        })
    }
}

impl TryFrom<String> for LayerId {
    type Error = Error;

    fn try_from(text: String) -> Result<Self, Error> {
        text.parse()
    }
}

impl From<LayerId> for String {
    fn from(id: LayerId) -> Self {
        id.to_string()
    }
}
