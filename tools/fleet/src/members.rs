//! Who is in the fleet, as of the last that the API server said.

use std::collections::BTreeMap;
use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use coppice_api::NodeNumber;
use coppice_rootfs::Digest;
use serde::{Deserialize, Serialize};

use crate::placement;

/// Names what one node's volume holds. A pod that comes back with an empty volume has another, and so
/// does one that was given up for lost.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct StoreId(pub u64);

/// A store, and the pod that has it or had it.
#[derive(Clone, Debug)]
pub struct Member {
    pub store: StoreId,
    /// The pod's name.
    pub node: String,
    pub number: NodeNumber,
    pub pod: Option<Pod>,
    pub standing: Standing,
    /// When its Lease was made, in seconds since 1970.
    pub entered: i64,
    /// That of its Lease, so that only one of two changes to that is made.
    pub version: String,
}

#[derive(Clone, Debug)]
pub struct Pod {
    pub ip: Option<IpAddr>,
    pub is_ready: bool,
    /// An operator has asked for it to be drained.
    pub is_cordoned: bool,
}

/// It only ever goes down this list.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    Alive,
    /// Given up. That node is bringing what it had back from the registry.
    Lost {
        rescuer: StoreId,
    },
    /// That is done.
    Replaced,
}

/// One of the catalogue's images.
#[derive(Clone, Debug, Default)]
pub struct Image {
    pub name: String,
    /// What to pull, unless every node has it.
    pub source: Option<String>,
    /// For each release and machine shape.
    pub goldens: BTreeMap<String, Golden>,
    /// The name and the version of its object.
    pub object: String,
    pub version: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Golden {
    /// Who has booted it, or is doing so.
    pub maker: StoreId,
    /// When that began, in seconds since 1970.
    pub claimed: u64,
    /// That of its manifest, once it is published.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub digest: Option<Digest>,
}

#[derive(Debug, Default)]
pub struct Members {
    /// By store.
    pub all: Vec<Member>,
    pub gateways: Vec<IpAddr>,
    pub images: Vec<Image>,
}

impl Member {
    pub fn is_alive(&self) -> bool {
        self.standing == Standing::Alive
    }

    pub fn is_ready(&self) -> bool {
        self.is_alive() && self.pod.as_ref().is_some_and(|pod| pod.is_ready)
    }

    pub fn is_cordoned(&self) -> bool {
        self.pod.as_ref().is_some_and(|pod| pod.is_cordoned)
    }

    pub fn ip(&self) -> Option<IpAddr> {
        self.pod.as_ref()?.ip
    }
}

impl Members {
    pub fn get(&self, store: StoreId) -> Option<&Member> {
        self.all.binary_search_by_key(&store, |member| member.store).ok().map(|at| &self.all[at])
    }

    /// Those that may have something, whether or not they answer.
    pub fn alive(&self) -> impl Iterator<Item = &Member> {
        self.all.iter().filter(|member| member.is_alive())
    }

    /// Those that may be offered a sandbox.
    pub fn open(&self) -> impl Iterator<Item = &Member> {
        self.all.iter().filter(|member| member.is_ready() && !member.is_cordoned())
    }

    /// When the latest of them came.
    pub fn latest_entry(&self) -> i64 {
        self.all.iter().map(|member| member.entered).max().unwrap_or_default()
    }

    /// The first of the stores whose contents are on their way back.
    pub fn first_lost(&self) -> Option<&Member> {
        self.all.iter().find(|member| matches!(member.standing, Standing::Lost { .. }))
    }
}

/// In the order in which they are tried for this key.
pub fn ranked<'a>(key: u64, members: impl Iterator<Item = &'a Member>) -> Vec<&'a Member> {
    let mut members: Vec<_> = members.collect();
    placement::rank(key, &mut members, |member| member.store.0);
    members
}

impl fmt::Display for StoreId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

impl FromStr for StoreId {
    type Err = std::num::ParseIntError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        u64::from_str_radix(text.trim(), 16).map(Self)
    }
}

impl TryFrom<String> for StoreId {
    type Error = std::num::ParseIntError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

impl From<StoreId> for String {
    fn from(id: StoreId) -> Self {
        id.to_string()
    }
}
