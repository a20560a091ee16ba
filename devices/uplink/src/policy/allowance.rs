//! Keeping one policy within another, as a gateway does with what its tenants ask for.

use super::rule::{Hosts, PUBLIC_ONLY, Rule};
use super::{HOST_NAME, Kind, OWN_PREFIX, Policy, PolicyError};
use crate::ranges;

/// How much of what one rule opens is opened by another.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Cover {
    None,
    PublicPart,
    Whole,
}

impl Policy {
    /// A policy that reaches nothing which `allowance` does not, or the first entry that is beyond it.
    ///
    /// A name may lead to a private address. So unless the allowance lists that very name, its entry
    /// is narrowed to public ones.
    pub fn within(self, allowance: &Self) -> Result<Self, PolicyError> {
        let mut entries = Vec::new();
        for (rule, entry) in self.rules().iter().zip(self.entries()) {
            let best = allowance.rules().iter().map(|allowed| allowed.covers(rule)).max();
            match best.unwrap_or(Cover::None) {
                Cover::None => {
                    let allowed = allowance.entries();
                    return Err(PolicyError(format!("{entry:?} is not within {allowed:?}")));
                }
                Cover::PublicPart if rule.may_be_private() => {
                    entries.push(format!("{PUBLIC_ONLY}{entry}"));
                }
                _ => entries.push(entry.into()),
            }
        }
        if matches!(self.0, Kind::List(_)) { Self::list(&entries) } else { Ok(self) }
    }
}

impl Rule {
    fn may_be_private(&self) -> bool {
        !self.public_only && matches!(self.hosts, Hosts::Name(_) | Hosts::Network(_))
    }

    fn covers(&self, other: &Self) -> Cover {
        if self.port.is_some() && self.port != other.port {
            return Cover::None;
        }
        let cover = self.hosts.covers(&other.hosts);
        if self.public_only { cover.min(Cover::PublicPart) } else { cover }
    }
}

impl Hosts {
    fn covers(&self, other: &Self) -> Cover {
        match (self, other) {
            _ if self == other => Cover::Whole,
            (_, Self::Name(name)) if name == HOST_NAME => Cover::None,
            (Self::Public, Self::Name(_) | Self::Under(_)) => Cover::PublicPart,
            (Self::Under(suffix), Self::Name(name) | Self::Under(name))
                if name.ends_with(suffix) =>
            {
                Cover::PublicPart
            }
            (_, Self::Network(inner)) => {
                let closed = ranges::of(inner.addr()).map(|(range, _)| range);
                match (self, closed.filter(|range| range.contains(inner))) {
                    (Self::Public, None) => Cover::PublicPart,
                    (Self::Network(outer), _) if !outer.contains(inner) => Cover::None,
                    // A closed range is listed only by a network within it.
                    (Self::Network(outer), Some(range)) if range.contains(outer) => Cover::Whole,
                    (Self::Network(outer), None) if outer.prefix_len() >= OWN_PREFIX => {
                        Cover::Whole
                    }
                    (Self::Network(_), None) => Cover::PublicPart,
                    _ => Cover::None,
                }
            }
            _ => Cover::None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::Destination;

    const ENTRIES: [&str; 19] = [
        "*",
        "*:443",
        "a.example",
        "a.example:443",
        "public a.example",
        "*.example",
        "*.a.example",
        "*.internal",
        "localhost",
        "127.0.0.1",
        "0.0.0.0/0",
        "8.0.0.0/7",
        "8.8.8.0/24",
        "10.0.0.0/7",
        "10.0.0.0/8",
        "10.1.0.0/16:80",
        "169.254.0.0/16",
        "::/0",
        "fd00::/16",
    ];

    fn policy(entry: &str) -> Policy {
        Policy::list(&[entry]).unwrap()
    }

    fn destinations() -> Vec<Destination<'static>> {
        let mut all = Vec::new();
        for address in
            ["8.8.8.8", "10.1.2.3", "127.0.0.1", "169.254.9.9", "2606:4700::1", "fd00::1"]
        {
            for name in [None, Some("a.example"), Some("b.a.example"), Some(HOST_NAME)] {
                for (vouched, own) in [(false, false), (true, false), (false, true)] {
                    all.push(Destination { address: address.parse().unwrap(), name, vouched, own });
                }
            }
        }
        all
    }

    #[test]
    fn what_is_within_an_allowance_reaches_nothing_else() {
        for allowance in ENTRIES.map(policy) {
            for narrowed in ENTRIES.iter().filter_map(|it| policy(it).within(&allowance).ok()) {
                for to in destinations() {
                    for port in [Some(80), Some(443)] {
                        let escapes = narrowed.allows(&to, port) && !allowance.allows(&to, port);
                        assert!(!escapes, "{narrowed:?} within {allowance:?} reaches {to:?}");
                    }
                }
            }
        }
    }

    #[test]
    fn the_usual_requests_fit_an_open_allowance() {
        let within = |entry| policy(entry).within(&Policy::open());
        assert_eq!(within("pypi.org:443").unwrap(), policy("public pypi.org:443"));
        assert_eq!(within("*.example.com").unwrap(), policy("*.example.com"));
        assert_eq!(Policy::open().within(&Policy::open()).unwrap(), Policy::open());
        assert!(within("10.0.0.1").unwrap_err().to_string().contains("10.0.0.1"));
        assert!(within("localhost").is_err());
        assert!(Policy::open().within(&Policy::default()).is_err());
    }
}
