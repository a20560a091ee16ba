//! The `WWW-Authenticate` header, in which a registry says how to log in.

use http_auth::{ChallengeParser, ChallengeRef};

#[derive(Debug, PartialEq)]
pub enum Challenge {
    Basic,
    /// Ask `realm` for a token.
    Bearer {
        realm: String,
        service: Option<String>,
    },
}

impl Challenge {
    /// Picks from a list of challenges, preferring a token.
    pub fn parse(header: &str) -> Option<Self> {
        let offers: Vec<_> = ChallengeParser::new(header).map_while(Result::ok).collect();
        let offer = |scheme| offers.iter().find(|offer| offer.scheme.eq_ignore_ascii_case(scheme));
        let bearer = offer("bearer").and_then(|offer| {
            Some(Self::Bearer {
                realm: parameter(offer, "realm")?,
                service: parameter(offer, "service"),
            })
        });
        bearer.or(offer("basic").map(|_| Self::Basic))
    }
}

fn parameter(offer: &ChallengeRef<'_>, wanted: &str) -> Option<String> {
    let (_, value) = offer.params.iter().find(|(name, _)| name.eq_ignore_ascii_case(wanted))?;
    Some(value.to_unescaped())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_scheme_that_we_lack_is_passed_over() {
        assert_eq!(Challenge::parse("Negotiate, BASIC"), Some(Challenge::Basic));
        assert_eq!(Challenge::parse(r#"Digest realm="Basic, Bearer realm=x""#), None);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn quoted_values_come_back_whole(realm in r#"[a-z,="\\]{0,12}"#) {
            let header = format!(r#"Basic realm="x", Bearer scope="a,b", Realm={realm:?},service=s"#);
            let expected = Challenge::Bearer { realm, service: Some("s".into()) };
            prop_assert_eq!(Challenge::parse(&header), Some(expected));
        }
    }
}
