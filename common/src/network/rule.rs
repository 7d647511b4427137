//! A rule that allows traffic: `[METHOD,METHOD ]HOST[:PORT][/PATH]`.

use super::{Destination, Host};
use crate::Error;
use crate::base::ids::Name;
use crate::base::text::quoted;
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;
use std::fmt;
use std::str::FromStr;

const DEFAULT_PORT: u16 = 443;
const METHODS: [&str; 7] = ["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"];

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Hosts {
    /// Every name, and every public address.
    Any,
    /// The names that end in this, which starts with a dot.
    Below(String),
    One(Host),
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Rule {
    hosts: Hosts,
    /// `None` for any, here and below.
    port: Option<u16>,
    methods: Option<BTreeSet<String>>,
    /// Exact, or a prefix if it ends in `*`.
    path: Option<String>,
}

impl Hosts {
    fn covers(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Any, Self::One(host)) => !host.is_private_address(),
            (Self::Any, _) => true,
            (Self::Below(suffix), Self::Below(name) | Self::One(Host::Name(name))) => name.ends_with(suffix),
            _ => self == other,
        }
    }
}

impl Rule {
    /// Everything at one host and port.
    pub fn only(destination: &Destination) -> Self {
        Self {
            hosts: Hosts::One(destination.host.clone()),
            port: Some(destination.port),
            methods: None,
            path: None,
        }
    }

    pub fn reaches(&self, destination: &Destination) -> bool {
        self.reaches_all_of(&Self::only(destination))
    }

    /// Like [`Self::covers`], for hosts and ports alone.
    pub fn reaches_all_of(&self, other: &Self) -> bool {
        self.hosts.covers(&other.hosts) && (self.port.is_none() || self.port == other.port)
    }

    pub fn permits(&self, destination: &Destination, method: &str, path: &str) -> bool {
        self.reaches(destination)
            && self.methods.as_ref().is_none_or(|methods| methods.contains(method))
            && self.path.as_ref().is_none_or(|pattern| is_plain_path(path) && path_matches(pattern, path))
    }

    /// Whether this allows all that `other` does.
    pub fn covers(&self, other: &Self) -> bool {
        let has_methods =
            |ours: &BTreeSet<String>| other.methods.as_ref().is_some_and(|theirs| theirs.is_subset(ours));
        let has_path = |ours: &String| other.path.as_ref().is_some_and(|theirs| path_matches(ours, theirs));
        self.reaches_all_of(other)
            && self.methods.as_ref().is_none_or(has_methods)
            && self.path.as_ref().is_none_or(has_path)
    }

    /// Whether it names methods or a path, so that requests must be read in order to apply it.
    pub fn looks_at_requests(&self) -> bool {
        self.methods.is_some() || self.path.is_some()
    }

    /// `None` for any.
    pub fn port(&self) -> Option<u16> {
        self.port
    }

    pub(super) fn is_one_destination(&self) -> bool {
        matches!(self.hosts, Hosts::One(_)) && self.port.is_some() && !self.looks_at_requests()
    }

    /// What is left of it with only GET and HEAD.
    pub fn read_only(&self) -> Option<Self> {
        let reads = ["GET", "HEAD"].map(str::to_owned).into_iter();
        let methods: BTreeSet<_> =
            reads.filter(|read| self.methods.as_ref().is_none_or(|own| own.contains(read))).collect();
        (!methods.is_empty()).then(|| Self { methods: Some(methods), ..self.clone() })
    }

    /// Itself, or if it is for `*`, one rule like it for each of these destinations that it reaches.
    pub fn without_any_host(&self, used: &[Destination]) -> Vec<Self> {
        if self.hosts != Hosts::Any {
            return vec![self.clone()];
        }
        let only = |to: &Destination| Self {
            hosts: Hosts::One(to.host.clone()),
            port: Some(to.port),
            ..self.clone()
        };
        used.iter().filter(|to| self.reaches(to)).map(only).collect()
    }

    pub fn names_private_address(&self) -> bool {
        matches!(&self.hosts, Hosts::One(host) if host.is_private_address())
    }

    /// Reads the `HOST[:PORT]` that a secret is bound to.
    pub fn parse_host(text: &str) -> Result<Self, Error> {
        let rule: Self = text.parse()?;
        let is_a_host = !rule.looks_at_requests() && rule.hosts != Hosts::Any;
        crate::require!(is_a_host, "{} is not a host for a secret; write HOST or HOST:PORT", quoted(text));
        Ok(rule)
    }

    fn read(text: &str) -> Result<Self, String> {
        let (methods, target) = text
            .trim()
            .rsplit_once(' ')
            .map_or((None, text.trim()), |(methods, target)| (Some(methods), target));
        if text.len() > 1024 {
            return Err("it is longer than 1024 bytes".to_owned());
        } else if is_method(target) {
            // Split from its host by a shell or a comma, which would leave that host open to every method.
            return Err(
                "a method needs its host in the same rule; quote the two, as in 'GET example.com'".to_owned()
            );
        } else if target.contains("://") {
            return Err(
                "write the host without a scheme, as in `api.example.com` or `example.com:80`".to_owned()
            );
        }
        let (authority, path) =
            target.find('/').map_or((target, None), |slash| (&target[..slash], Some(&target[slash..])));
        let (host, port) = match authority.rsplit_once(':').filter(|(_, port)| !port.ends_with(']')) {
            Some((host, "*")) => (host, None),
            Some((host, port)) => (
                host,
                Some(
                    port.parse()
                        .ok()
                        .filter(|port| *port > 0)
                        .ok_or("its port must be 1 to 65535, or `*`")?,
                ),
            ),
            None => (authority, Some(DEFAULT_PORT)),
        };
        let hosts = match (host, host.strip_prefix("*.").map(Host::parse), Host::parse(host)) {
            ("*", ..) => Hosts::Any,
            (_, Some(Some(Host::Name(name))), _) => Hosts::Below(format!(".{name}")),
            (_, _, Some(host)) => Hosts::One(host),
            _ => return Err("its host must be a name, `*.` and a name, an IPv4 address, an IPv6 address in brackets, or `*`".to_owned()),
        };
        if let Some(path) = path {
            let fixed = path.strip_suffix('*').unwrap_or(path);
            if matches!(hosts, Hosts::One(Host::Address(_)))
                && path.len() > 1
                && path[1..].parse::<u8>().is_ok()
            {
                return Err("a rule names one address, not a network".to_owned());
            } else if path == "/" {
                return Err("`/` would allow only the front page; leave it out, or write `/*`".to_owned());
            } else if fixed.contains(['*', '?', '#'])
                || !fixed.bytes().all(|byte| byte.is_ascii_graphic())
                || !is_plain_path(fixed)
            {
                return Err(
                    "its path may end in `*`, and may hold no other `*`, no query and no `..`".to_owned()
                );
            }
        }
        let method = |word: &str| {
            Some(word.trim().to_ascii_uppercase()).filter(|method| METHODS.contains(&method.as_str()))
        };
        let methods = methods.map(|list| list.split(',').map(method).collect::<Option<_>>().ok_or(()));
        let methods = methods.transpose().map_err(|()| {
            format!("before the host come only methods ({}), with commas", METHODS.join(","))
        })?;
        Ok(Self { hosts, port, methods, path: path.map(str::to_owned) })
    }
}

fn path_matches(pattern: &str, path: &str) -> bool {
    pattern.strip_suffix('*').map_or(pattern == path, |prefix| path.starts_with(prefix))
}

/// False if some server could read the path as leading out of its folder.
fn is_plain_path(path: &str) -> bool {
    let mut decoded = path.to_ascii_lowercase();
    for (escape, character) in
        [("%25", "%"), ("%25", "%"), ("%2e", "."), ("%2f", "/"), ("%5c", "/"), ("\\", "/"), ("%3b", ";")]
    {
        decoded = decoded.replace(escape, character);
    }
    !decoded.split('/').any(|segment| {
        segment.strip_prefix("..").is_some_and(|rest| rest.is_empty() || rest.starts_with([';', '%']))
    })
}

impl FromStr for Rule {
    type Err = Error;
    fn from_str(text: &str) -> Result<Self, Error> {
        Self::read(text)
            .map_err(|fault| Error::invalid(format!("the rule {} is malformed: {fault}", quoted(text))))
    }
}

fn is_method(word: &str) -> bool {
    METHODS.iter().any(|method| word.eq_ignore_ascii_case(method))
}

impl fmt::Display for Rule {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(methods) = &self.methods {
            write!(out, "{} ", crate::base::wire::strings(methods).join(","))?;
        }
        match &self.hosts {
            Hosts::Any => write!(out, "*"),
            Hosts::Below(suffix) => write!(out, "*{suffix}"),
            Hosts::One(host) => write!(out, "{host}"),
        }?;
        // Without its port, a host that is named like a method would not be read back.
        let needs_port = matches!(&self.hosts, Hosts::One(host) if is_method(&host.to_string()));
        match self.port {
            Some(DEFAULT_PORT) if !needs_port => {}
            Some(port) => write!(out, ":{port}")?,
            None => write!(out, ":*")?,
        }
        out.write_str(self.path.as_deref().unwrap_or_default())
    }
}

/// A rule, or `@name` for the rules of a host group.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum Selector {
    Rule(Rule),
    Group(Name),
}

impl FromStr for Selector {
    type Err = Error;
    fn from_str(text: &str) -> Result<Self, Error> {
        text.strip_prefix('@')
            .map_or_else(|| text.parse().map(Self::Rule), |name| name.parse().map(Self::Group))
    }
}

impl fmt::Display for Selector {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Rule(rule) => rule.fmt(out),
            Self::Group(name) => write!(out, "@{name}"),
        }
    }
}

macro_rules! stored_as_text {
    ($($name:ident),+) => {$(
        impl TryFrom<String> for $name {
            type Error = Error;
            fn try_from(text: String) -> Result<Self, Error> {
                text.parse()
            }
        }

        impl From<$name> for String {
            fn from(value: $name) -> String {
                value.to_string()
            }
        }
    )+};
}
stored_as_text!(Rule, Selector);

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    fn permits(rule: &str, request: &str) -> bool {
        let [method, host, port, path] = request.split(' ').collect::<Vec<_>>()[..] else {
            panic!("{request}")
        };
        let destination = Destination { host: Host::parse(host).unwrap(), port: port.parse().unwrap() };
        rule.parse::<Rule>().unwrap().permits(&destination, method, path)
    }

    #[test]
    fn a_rule_permits_what_it_names_and_nothing_like_it() {
        for (rule, request, expected) in [
            ("example.com", "PUT EXAMPLE.com. 443 /", true),
            ("example.com", "GET example.com 80 /", false),
            ("example.com", "GET a.example.com 443 /", false),
            ("*.example.com:*", "GET a.b.example.com 8080 /", true),
            ("*.example.com", "GET example.com 443 /", false),
            ("*.example.com", "GET badexample.com 443 /", false),
            ("*", "GET 1.1.1.1 443 /", true),
            ("*:*", "GET 10.0.0.1 443 /", false),
            ("[::1]:8080", "GET [::1] 8080 /", true),
            ("get, head example.com/v1/*", "HEAD example.com 443 /v1/a%2Fb", true),
            ("GET example.com/v1/*", "POST example.com 443 /v1/a", false),
            ("example.com/v1/*", "GET example.com 443 /v10", false),
            ("example.com/v1", "GET example.com 443 /v1/a", false),
        ] {
            assert_eq!(permits(rule, request), expected, "{rule} / {request}");
        }
        for way_out in
            ["../admin", "%2e%2E/admin", "..%2fadmin", "..;/admin", "%252e%252e/admin", "..\\admin", "a/.."]
        {
            assert!(!permits("example.com/v1/*", &format!("GET example.com 443 /v1/{way_out}")), "{way_out}");
        }
    }

    #[test]
    fn a_host_that_is_named_like_a_method_is_read_back() {
        assert_eq!("POST:443".parse::<Rule>().unwrap().to_string(), "post:443");
    }

    #[test]
    fn a_malformed_rule_is_named() {
        for text in [
            "",
            "https://example.com",
            "example.com:0",
            "example.com:x",
            "a*.example.com",
            "*.10.0.0.1",
            "::1",
            "a.com,b.com",
            "a.com b.com",
            "FETCH a.com",
            "GET",
            "a.com/",
            "a.com/*/b",
            "a.com/b?c",
            "a.com/../b",
            "10.0.0.0/8",
        ] {
            assert!(text.parse::<Rule>().unwrap_err().to_string().contains(&quoted(text)), "{text}");
        }
    }

    const RULES: &str = r"(GET |POST |GET,POST )?(\*|\*\.com|\*\.a\.com|a\.com|b\.a\.com|10\.0\.0\.1)(:80|:\*)?(/\*|/x|/x\*|/x/\*)?";

    proptest! {
        #![proptest_config(ProptestConfig { cases: 3000, rng_seed: RngSeed::Fixed(3), ..Default::default() })]

        #[test]
        fn a_rule_under_a_ceiling_permits_nothing_that_the_ceiling_does_not(ceiling in RULES, rule in RULES) {
            let parsed: Rule = rule.parse().unwrap();
            prop_assert_eq!(parsed.to_string(), rule.clone());
            if ceiling.parse::<Rule>().unwrap().covers(&parsed) {
                for host in ["a.com", "b.a.com", "c.org", "10.0.0.1"] {
                    for rest in ["80 /x", "443 /x", "443 /xy", "443 /x/y", "22 /", "443 /x/../y"] {
                        for request in ["GET", "POST", "PUT"].map(|method| format!("{method} {host} {rest}")) {
                            prop_assert!(!permits(&rule, &request) || permits(&ceiling, &request), "{request}");
                        }
                    }
                }
            }
        }

        #[test]
        fn any_text_is_a_rule_or_an_error(text in r"[a-c*.:/\[\]%, é0-9]{0,16}") {
            if let Ok(rule) = text.parse::<Rule>() {
                prop_assert_eq!(rule.to_string().parse(), Ok(rule));
            }
        }
    }
}
