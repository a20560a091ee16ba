//! The `WWW-Authenticate` header, in which a registry says how to log in.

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
        let (mut basic, mut realm, mut service) = (false, None, None);
        let mut scheme = String::new();
        for item in items(header) {
            let (names, value) = item.split_once('=').unwrap_or((&item, ""));
            let mut names: Vec<_> = names.split_whitespace().map(str::to_lowercase).collect();
            let key = if item.contains('=') { names.pop() } else { None };
            scheme = names.pop().unwrap_or(scheme);
            match (scheme.as_str(), key.as_deref()) {
                ("basic", _) => basic = true,
                ("bearer", Some("realm")) => realm = Some(value.trim().into()),
                ("bearer", Some("service")) => service = Some(value.trim().into()),
                _ => {}
            }
        }
        realm.map(|realm| Self::Bearer { realm, service }).or(basic.then_some(Self::Basic))
    }
}

/// Splits at the commas outside quotes, and removes the quoting.
fn items(header: &str) -> Vec<String> {
    let (mut items, mut item, mut quoted) = (Vec::new(), String::new(), false);
    let mut characters = header.chars();
    while let Some(character) = characters.next() {
        match character {
            '"' => quoted = !quoted,
            '\\' if quoted => item.extend(characters.next()),
            ',' if !quoted => items.push(std::mem::take(&mut item)),
            other => item.push(other),
        }
    }
    items.push(item);
    items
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
