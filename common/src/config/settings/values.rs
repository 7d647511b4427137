//! Reads one value, with the same rules in a flag, a variable and `muster.toml`.

use super::ExecutorChoice;
use crate::agent::usage::Money;
use crate::base::text::quoted;
use crate::base::wire::{self};
use crate::{Error, require};
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

pub use crate::agent::model_name as model;

const MAX_DURATION: Duration = Duration::from_secs(10 * 366 * 24 * 3600);

pub fn any_text(text: &str) -> Result<String, Error> {
    Ok(text.to_owned())
}

pub fn whole_number(text: &str, range: RangeInclusive<u32>) -> Result<u32, Error> {
    text.trim().parse().ok().filter(|number| range.contains(number)).ok_or_else(|| {
        Error::invalid(format!(
            "{} is not a whole number from {} to {}",
            quoted(text),
            range.start(),
            range.end()
        ))
    })
}

pub(crate) fn switch(text: &str) -> Result<bool, Error> {
    text.parse().map_err(|_| Error::invalid(format!("{} is neither true nor false", quoted(text))))
}

/// An empty one would always succeed.
pub(crate) fn command(text: &str) -> Result<String, Error> {
    require!(!text.trim().is_empty(), "the command is empty; give one, or leave the setting out");
    Ok(text.to_owned())
}

pub fn slots(text: &str) -> Result<u32, Error> {
    whole_number(text, 1..=1024)
}

pub fn duration(text: &str) -> Result<Duration, Error> {
    // To the parser a capital M is months, and people who type it mean minutes as often.
    require!(
        !text.split(|c: char| !c.is_alphabetic()).any(|unit| unit == "M"),
        "{} could mean minutes or months; write `m` for minutes, or `months`",
        quoted(text)
    );
    humantime::parse_duration(&text.to_lowercase())
        .ok()
        .filter(|duration| !duration.is_zero() && *duration <= MAX_DURATION)
        .ok_or_else(|| {
            Error::invalid(format!("{} is not a duration", quoted(text)))
                .hint("give a unit, as in 30s, 10m or 2h")
        })
}

pub(crate) fn leader_lease(text: &str) -> Result<Duration, Error> {
    let length = duration(text)?;
    require!((1..=600).contains(&length.as_secs()), "{} is not between 1s and 10m", quoted(text));
    Ok(length)
}

/// Text that is or holds a secret. No message repeats it.
#[derive(Clone, PartialEq)]
pub struct Hidden(pub String);

impl std::fmt::Debug for Hidden {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str("hidden")
    }
}

pub fn database(text: &str) -> Result<Hidden, Error> {
    require!(
        ["postgres://", "postgresql://"].iter().any(|scheme| text.trim().starts_with(scheme)),
        "write the database as postgres://USER@HOST/NAME, or leave it out for SQLite"
    );
    Ok(Hidden(text.trim().to_owned()))
}

pub fn bucket(text: &str) -> Result<String, Error> {
    let url = text.trim().trim_end_matches('/');
    let is_plain = |part: &str| {
        !part.trim_matches('.').is_empty()
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    require!(
        url.strip_prefix("s3://").is_some_and(|place| place.split('/').all(is_plain)),
        "write the blobs' place as s3://BUCKET/PREFIX, in letters, digits and -_. The endpoint and the keys go in the AWS_* variables"
    );
    Ok(url.to_owned())
}

pub(crate) fn master_key(text: &str) -> Result<Hidden, Error> {
    require!(
        crate::base::sealing::SealingKey::from_hex(text.as_bytes()).is_ok(),
        "a master key is 64 hex digits, as `openssl rand -hex 32` prints; for a file, set `master_key_file`"
    );
    Ok(Hidden(text.to_owned()))
}

pub fn size(text: &str) -> Result<u64, Error> {
    let bytes = text.trim().parse::<bytesize::ByteSize>().ok().map(|size| size.as_u64());
    // A small bare number was surely meant as megabytes or gigabytes.
    bytes.filter(|bytes| *bytes >= 1_000_000).ok_or_else(|| {
        Error::invalid(format!("{} is not a size of 1MB or more", quoted(text)))
            .hint("give a unit, as in 512MiB or 2GiB")
    })
}

pub fn millicpus(text: &str) -> Result<u64, Error> {
    let cpus = text.trim().parse::<f64>().ok().filter(|cpus| (0.01..=100_000.0).contains(cpus));
    cpus.map(|cpus| (cpus * 1000.0).round() as u64).ok_or_else(|| {
        Error::invalid(format!("{} is not a number of CPUs", quoted(text)))
            .hint("give 0.01 or more, as in 0.5 or 4")
    })
}

pub fn tokens(text: &str) -> Result<u64, Error> {
    let plain = text.trim().to_lowercase().replace('_', "");
    let scaled = |unit, size| Some(plain.strip_suffix(unit)?.trim_end().parse::<f64>().ok()? * size);
    // Without a unit, 500.000 may be meant as either of two numbers.
    let count = scaled('k', 1e3).or(scaled('m', 1e6)).or(plain.parse::<u64>().ok().map(|count| count as f64));
    count.filter(|count| (1.0..=1e15).contains(count)).map(|count| count.round() as u64).ok_or_else(|| {
        Error::invalid(format!("{} is not a number of tokens", quoted(text)))
            .hint("write one as in 20000, 500k or 2M")
    })
}

pub fn cost(text: &str) -> Result<Money, Error> {
    let cost = text.parse()?;
    require!(cost > Money(0), "a limit on cost must be more than 0");
    Ok(cost)
}

pub fn address(text: &str) -> Result<String, Error> {
    let is_host = |host: &str| {
        !host.is_empty()
            && host.chars().all(|character| character.is_ascii_alphanumeric() || "._-".contains(character))
    };
    require!(
        text.parse::<std::net::SocketAddr>().is_ok()
            || text.rsplit_once(':').is_some_and(|(host, port)| is_host(host) && port.parse::<u16>().is_ok()),
        "{} is not an address; write HOST:PORT, as in hub.example.com:7411 or [::1]:7411",
        quoted(text)
    );
    Ok(text.to_owned())
}

/// A site's address as a browser writes it in an `Origin` header.
pub(crate) fn https_origin(text: &str) -> Result<String, Error> {
    let origin = text.trim_end_matches('/').to_lowercase();
    let is_site = |site: &str| address(site).is_ok() || address(&format!("{site}:443")).is_ok();
    require!(
        origin.strip_prefix("https://").is_some_and(is_site),
        "{} is not of the form https://HOST or https://HOST:PORT, with no path",
        quoted(text)
    );
    Ok(origin.trim_end_matches(":443").to_owned())
}

/// A URL to which a secret may be sent: https, or plain http that stays on this machine.
pub fn secure_url(text: &str) -> Result<String, Error> {
    let is_secure = |uri: tonic::transport::Uri| {
        let host = uri.host().unwrap_or_default();
        let is_local = host == "localhost"
            || host.trim_matches(['[', ']']).parse().is_ok_and(|ip: std::net::IpAddr| ip.is_loopback());
        uri.scheme_str() == Some("https") || (uri.scheme_str() == Some("http") && is_local)
    };
    require!(
        !text.contains(['@', '\\']) && text.trim().parse().is_ok_and(is_secure),
        "give an https URL with no login in it, as in https://example.com; plain http is only for this machine"
    );
    Ok(text.trim().to_owned())
}

pub fn executor(text: &str) -> Result<ExecutorChoice, Error> {
    require!(
        !text.eq_ignore_ascii_case("podman"),
        "Podman is not supported: the only container runtime is Docker Engine; use auto, docker or host"
    );
    word(text, "executor")
}

/// One of the words of `T`, in either case.
pub(crate) fn word<T: std::str::FromStr + strum::VariantNames>(text: &str, what: &str) -> Result<T, Error> {
    wire::word(&text.to_ascii_lowercase(), what)
}

pub fn job_image(text: &str) -> Result<String, Error> {
    crate::job::spec::check_job_image(text).map(|()| text.to_owned())
}

pub fn image(text: &str) -> Result<String, Error> {
    crate::job::spec::check_image(text).map(|()| text.to_owned())
}

pub fn key_value(text: &str) -> Result<(String, String), Error> {
    match text.split_once('=') {
        Some((key, value)) if !key.is_empty() => Ok((key.to_owned(), value.to_owned())),
        _ => Err(Error::invalid(format!("{} is not of the form KEY=VALUE", quoted(text)))),
    }
}

pub fn path(text: &str) -> Result<PathBuf, Error> {
    let path = match (text.strip_prefix("~/"), dirs::home_dir()) {
        (Some(rest), Some(home)) => home.join(rest),
        _ => PathBuf::from(text),
    };
    require!(path.is_absolute(), "{} must start with `/` or `~/`", quoted(text));
    Ok(path)
}

/// The operator's own HTTP proxy.
#[derive(Debug, Clone, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Proxy {
    pub address: String,
    /// The value of the `Proxy-Authorization` header.
    pub authorization: Option<String>,
}

/// No message repeats the input, which may hold a password.
pub fn proxy(text: &str) -> Result<Proxy, Error> {
    use base64::Engine;
    let malformed =
        || Error::invalid("write the proxy as http://HOST:PORT or http://USER:PASSWORD@HOST:PORT");
    let authority = text.strip_prefix("http://").ok_or_else(malformed)?.trim_end_matches('/');
    let (login, host) =
        authority.rsplit_once('@').map_or((None, authority), |(login, host)| (Some(login), host));
    let basic = |login| {
        let login: Vec<u8> = percent_encoding::percent_decode_str(login).collect();
        format!("Basic {}", base64::engine::general_purpose::STANDARD.encode(login))
    };
    Ok(Proxy { address: address(host).map_err(|_| malformed())?, authorization: login.map(basic) })
}
