//! Hosts, and which addresses belong to the open internet.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Host {
    /// In lower case, with no final dot.
    Name(String),
    Address(IpAddr),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Destination {
    pub host: Host,
    pub port: u16,
}

impl Host {
    /// An IPv6 address must be in brackets, as in a URL.
    pub fn parse(text: &str) -> Option<Self> {
        if let Some(inner) = text.strip_prefix('[') {
            return Some(Self::Address(inner.strip_suffix(']')?.parse::<Ipv6Addr>().ok()?.to_canonical()));
        }
        let name = text.strip_suffix('.').unwrap_or(text).to_ascii_lowercase();
        if let Ok(address) = name.parse::<Ipv4Addr>() {
            return Some(Self::Address(address.into()));
        }
        let is_label = |label: &str| {
            (1..=63).contains(&label.len())
                && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
        };
        // Resolvers read `2130706433` and `0x7f.1` as addresses.
        let looks_numeric = name
            .rsplit('.')
            .next()
            .is_some_and(|last| last.starts_with("0x") || last.bytes().all(|byte| byte.is_ascii_digit()));
        (name.len() <= 253 && name.split('.').all(is_label) && !looks_numeric).then_some(Self::Name(name))
    }

    /// Without brackets, as a resolver and TLS want it.
    pub fn bare(&self) -> String {
        match self {
            Self::Name(name) => name.clone(),
            Self::Address(address) => address.to_string(),
        }
    }

    /// Whether it is an address, and not one of the open internet.
    pub fn is_private_address(&self) -> bool {
        matches!(self, Self::Address(address) if !is_public(*address))
    }
}

impl fmt::Display for Host {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Address(IpAddr::V6(address)) => write!(out, "[{address}]"),
            other => out.write_str(&other.bare()),
        }
    }
}

impl fmt::Display for Destination {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}:{}", self.host, self.port)
    }
}

/// False for loopback, private, link-local and every other special-purpose address, also inside an IPv6 one.
pub fn is_public(address: IpAddr) -> bool {
    let embedded =
        |high: u16, low: u16| is_public(Ipv4Addr::from(u32::from(high) << 16 | u32::from(low)).into());
    match address.to_canonical() {
        IpAddr::V4(address) => {
            !(address.is_loopback()
            || address.is_private()
            || address.is_link_local()
            || address.is_documentation()
            // "This network", carrier-grade NAT, protocol assignments, benchmarking, multicast and reserved.
            || matches!(address.octets(), [0, ..] | [100, 64..=127, ..] | [192, 0, 0, _] | [198, 18 | 19, ..] | [224..=255, ..])
            // Azure's host agent, which has a public-looking address.
            || address == Ipv4Addr::new(168, 63, 129, 16))
        }
        IpAddr::V6(address) => match address.segments() {
            // NAT64 and 6to4.
            [0x64, 0xff9b, 0, 0, 0, 0, high, low] | [0x2002, high, low, ..] => embedded(high, low),
            // Teredo and other protocol assignments, and documentation.
            [0x2001, 0..=0x1ff | 0xdb8, ..] | [0x3fff, 0..=0xfff, ..] => false,
            [first, ..] => (0x2000..0x4000).contains(&first),
        },
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_addresses_of_the_open_internet_are_public() {
        let closed = "127.0.0.1 127.255.0.9 0.0.0.0 0.1.2.3 10.0.0.1 172.16.0.1 172.31.255.255 192.168.1.1 169.254.169.254
                      100.64.0.1 100.100.100.200 192.0.0.192 198.19.0.1 203.0.113.9 224.0.0.1 255.255.255.255 168.63.129.16
                      :: ::1 ::ffff:127.0.0.1 ::127.0.0.1 fe80::1 fc00::1 fd00:ec2::254 fec0::1 ff02::1 2001:db8::1 2001::1
                      64:ff9b::a00:1 64:ff9b:1::1 2002:7f00:1::";
        let open = "1.1.1.1 172.15.255.255 172.32.0.1 100.63.0.1 100.128.0.1 223.255.255.1 ::ffff:1.1.1.1 2606:4700::1
                    64:ff9b::101:101 2002:101:101::";
        for (addresses, expected) in [(closed, false), (open, true)] {
            for address in addresses.split_whitespace() {
                assert_eq!(is_public(address.parse().unwrap()), expected, "{address}");
            }
        }
    }

    #[test]
    fn a_host_has_one_spelling() {
        assert_eq!(Host::parse("API.Example.com."), Host::parse("api.example.com"));
        assert_eq!(Host::parse("[::ffff:10.0.0.1]"), Host::parse("10.0.0.1"));
        for text in [
            "",
            ".",
            "a..b",
            "2130706433",
            "0x7f.1",
            "127.1",
            "a.0x1",
            "::1",
            "[::1",
            "a b",
            "a/b",
            "u@a",
            "bücher.example",
        ] {
            assert_eq!(Host::parse(text), None, "{text}");
        }
    }
}
