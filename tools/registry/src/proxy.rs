//! Which proxy an address is reached through. The rules are Go's, and so Docker's.

use anyhow::{Result, anyhow};
use proxyvars::NoProxy;
use ureq::Proxy;
use ureq::http::Uri;

use crate::reference::is_secure;

pub fn for_address(to: &Uri) -> Result<Option<Proxy>> {
    choose(to, |name| std::env::var(name).ok())
}

fn choose(to: &Uri, variable: impl Fn(&str) -> Option<String>) -> Result<Option<Proxy>> {
    let either_case = |name: &str| {
        let given = |name: &str| variable(name).filter(|value| !value.is_empty());
        given(name).or_else(|| given(&name.to_lowercase()))
    };
    let exempt = NoProxy::from(either_case("NO_PROXY").unwrap_or_default().to_lowercase());
    if exempt.matches(&to.to_string().to_lowercase()) {
        return Ok(None);
    }
    let name = if is_secure(to) { "HTTPS_PROXY" } else { "HTTP_PROXY" };
    // Its value may hold a password.
    let parse = |url: String| Proxy::new(&url).map_err(|_| anyhow!("{name} is not a proxy's URL"));
    either_case(name).map(parse).transpose()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn proxy(to: &str, variables: &[(&str, &str)]) -> Option<String> {
        let variable = |name: &str| variables.iter().find(|it| it.0 == name).map(|it| it.1.into());
        choose(&to.parse().unwrap(), variable).unwrap().map(|proxy| proxy.host().into())
    }

    #[test]
    fn each_scheme_has_its_own_variable_and_all_proxy_is_neither() {
        let all = [("ALL_PROXY", "all:1"), ("https_proxy", "secure:1"), ("HTTP_PROXY", "plain:1")];
        assert_eq!(proxy("https://r.example/", &all).unwrap(), "secure");
        assert_eq!(proxy("http://r.example/", &all).unwrap(), "plain");
        assert_eq!(proxy("https://r.example/", &all[..1]), None);
    }

    #[test]
    fn no_proxy_takes_domains_ranges_and_ports() {
        let list = "a.example, .B.example,10.0.0.0/8,c.example:5000,*.d.example,e.example:443";
        let variables = [("HTTPS_PROXY", "http://proxy:1"), ("no_proxy", list)];
        let is_direct = |host| proxy(&format!("https://{host}/v2/"), &variables).is_none();
        let direct = [
            "a.example",
            "x.a.example",
            "x.b.example",
            "10.1.2.3:5000",
            "c.example:5000",
            "x.d.example",
            "e.example",
        ];
        for host in direct {
            assert!(is_direct(host), "{host}");
        }
        for host in ["xa.example", "b.example", "11.1.2.3", "c.example"] {
            assert!(!is_direct(host), "{host}");
        }
    }
}
