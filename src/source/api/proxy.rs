//! Whether the API server is reached through an HTTP proxy, decided as Go's clients decide it.

use std::net::IpAddr;

use anyhow::{Context, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use http::{HeaderValue, Uri};
use ipnet::IpNet;

/// The proxy for `server`, if any. `named` is the kubeconfig's `proxy-url`, to which `NO_PROXY`
/// does not apply. `variable` reads the environment.
pub fn choose(
    server: &Uri,
    named: Option<&str>,
    variable: impl Fn(&str) -> Option<String>,
) -> anyhow::Result<Option<Uri>> {
    if let Some(named) = named.filter(|url| !url.is_empty()) {
        return parse(named, "the kubeconfig's proxy-url").map(Some);
    }
    let either_case = |name: &str| {
        let value = |name: &str| variable(name).filter(|value| !value.is_empty());
        value(name).or_else(|| value(&name.to_lowercase()))
    };
    let exemptions = either_case("NO_PROXY").unwrap_or_default();
    if server.scheme_str() != Some("https") || is_exempt(server, &exemptions) {
        return Ok(None);
    }
    either_case("HTTPS_PROXY")
        .map(|url| parse(&url, "HTTPS_PROXY"))
        .transpose()
}

/// An error does not quote the text, which may hold a password.
fn parse(text: &str, origin: &str) -> anyhow::Result<Uri> {
    let expected = || format!("{origin} is not an http or https URL such as http://proxy:3128");
    let scheme = if text.contains("://") { "" } else { "http://" };
    let url = format!("{scheme}{}", text.trim());
    let url: Uri = url.parse().ok().with_context(expected)?;
    ensure!(
        matches!(url.scheme_str(), Some("http" | "https")),
        expected()
    );
    Ok(url)
}

/// The `Proxy-Authorization` header for the user and password in a proxy's URL.
pub fn authorization(proxy: &Uri) -> Option<HeaderValue> {
    let (user_info, _) = proxy.authority()?.as_str().rsplit_once('@')?;
    let mut pair: Vec<u8> = percent_encoding::percent_decode_str(user_info).collect();
    if !user_info.contains(':') {
        pair.push(b':');
    }
    HeaderValue::try_from(format!("Basic {}", BASE64_STANDARD.encode(pair))).ok()
}

/// Each entry of `NO_PROXY` is judged alone, so one that makes no sense voids no other.
fn is_exempt(server: &Uri, no_proxy: &str) -> bool {
    let host = server.host().unwrap_or_default().to_lowercase();
    let address = address_in(&host);
    let port = server.port_u16().unwrap_or(443);
    let exempts = |entry: &str| {
        if let Ok(range) = entry.parse::<IpNet>() {
            return address.is_some_and(|address| range.contains(&address));
        }
        let name = match entry.rsplit_once(':') {
            // The last colon of a bare IPv6 address does not begin a port.
            Some((name, listed)) if address_in(entry).is_none() => {
                if !listed.is_empty() && listed.parse() != Ok(port) {
                    return false;
                }
                name
            }
            _ => entry,
        };
        match address {
            Some(address) => address_in(name) == Some(address),
            None => is_in_domain(&host, name),
        }
    };
    let no_proxy = no_proxy.to_lowercase();
    let mut entries = no_proxy.split(',').map(str::trim);
    host == "localhost"
        || address.is_some_and(|address| address.is_loopback())
        || entries.any(|entry| entry == "*" || exempts(entry))
}

fn address_in(host: &str) -> Option<IpAddr> {
    let bare = host
        .strip_prefix('[')
        .and_then(|rest| rest.strip_suffix(']'));
    let address: IpAddr = bare.unwrap_or(host).parse().ok()?;
    Some(address.to_canonical())
}

/// `example.com` covers itself and its subdomains. `.example.com` and `*.example.com` cover only
/// the subdomains.
fn is_in_domain(host: &str, domain: &str) -> bool {
    let parent = domain.strip_prefix("*.").or(domain.strip_prefix('.'));
    let suffix = format!(".{}", parent.unwrap_or(domain));
    !domain.is_empty() && (host == domain || host.ends_with(&suffix))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(server: &str, named: Option<&str>, variables: &[(&str, &str)]) -> Option<String> {
        let variable = |name: &str| {
            let found = variables.iter().find(|(known, _)| *known == name);
            found.map(|(_, value)| value.to_string())
        };
        let proxy = choose(&server.parse().unwrap(), named, variable).unwrap();
        proxy.map(|url| url.to_string())
    }

    #[test]
    fn no_proxy_means_what_it_does_to_go() {
        let (v4, v6, name) = ("192.0.2.10:6443", "[2001:db8::1]:6443", "api.example.com");
        for (server, no_proxy, is_direct) in [
            (v4, "localhost,192.0.2.10,", true),
            (v4, "a,,192.0.2.10", true),
            (v4, "<local>,192.0.2.10", true),
            (v4, "192.0.2.10:6443", true),
            (v4, "localhost, 192.0.2.0/24", true),
            (v4, "10.0.0.0/99,:,[,é,192.0.2.77/24", true),
            (v4, "a,*", true),
            (v4, "", false),
            (v4, ",", false),
            (v4, "192.0.2.10:443", false),
            (v4, "192.0.2.1,2.10,192.0.3.0/24,::/0", false),
            (v6, "2001:DB8:0::1", true),
            (v6, "[2001:db8::1]:6443", true),
            (v6, "2001:db8::/32", true),
            (v6, "[2001:db8::1]:443,2001:db8::1:6443", false),
            (name, "Example.com", true),
            (name, ".example.com", true),
            (name, "*.example.com", true),
            (name, "api.example.com:443", true),
            (name, ".api.example.com,ample.com,example.com:6443,", false),
            ("localhost:6443", "", true),
            ("127.0.0.2:6443", "", true),
            ("[::1]:6443", "", true),
        ] {
            let variables = [("HTTPS_PROXY", "proxy:3128"), ("no_proxy", no_proxy)];
            let proxy = chosen(&format!("https://{server}"), None, &variables);
            let expected = (!is_direct).then_some("http://proxy:3128/");
            assert_eq!(proxy.as_deref(), expected, "{server} and {no_proxy:?}");
        }
    }

    #[test]
    fn the_kubeconfigs_proxy_beats_the_environment() {
        let variables = [("HTTPS_PROXY", "http://other"), ("NO_PROXY", "*")];
        let proxy = chosen("https://api", Some("https://named"), &variables);
        assert_eq!(proxy.as_deref(), Some("https://named/"));
    }

    #[test]
    fn a_password_is_decoded_and_never_shown() {
        let url = "http://me:p%40ss@proxy".parse().unwrap();
        assert_eq!(authorization(&url).unwrap(), "Basic bWU6cEBzcw==");
        let error = parse("socks5://me:secret@proxy", "HTTPS_PROXY").unwrap_err();
        let error = format!("{error:#}");
        assert!(error.contains("HTTPS_PROXY") && !error.contains("secret"));
    }
}
