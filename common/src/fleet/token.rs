//! The text of an enrolment token: where the hub is, how to recognise it, and a secret.

use crate::base::keys::sha256;
use crate::{Error, require};
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use std::fmt;
use std::str::FromStr;

const PREFIX: &str = "muster1_";
const CHECK_LENGTH: usize = 4;

#[derive(Clone, PartialEq, Eq)]
pub struct Token {
    /// SHA-256 of the certificate of the hub's authority.
    pub authority: [u8; 32],
    pub secret: [u8; 24],
    pub addresses: Vec<String>,
}

impl Token {
    /// Whether only the hub's own machine could use it.
    pub fn is_only_local(&self) -> bool {
        let is_loopback = |address: std::net::SocketAddr| address.ip().is_loopback();
        self.addresses.iter().all(|address| address.parse().is_ok_and(is_loopback))
    }

    pub fn authority_sha256(&self) -> String {
        hex::encode(self.authority)
    }
}

impl fmt::Display for Token {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut bytes = [&self.authority[..], &self.secret, self.addresses.join(",").as_bytes()].concat();
        bytes.extend(&sha256(&bytes)[..CHECK_LENGTH]);
        write!(formatter, "{PREFIX}{}", URL_SAFE_NO_PAD.encode(bytes))
    }
}

impl FromStr for Token {
    type Err = Error;

    /// No message repeats the input, which may be nearly a secret.
    fn from_str(text: &str) -> Result<Self, Error> {
        // Mail and chat programs wrap long lines, and Windows editors add a byte-order mark.
        let text: String = text.trim_start_matches('\u{feff}').split_whitespace().collect();
        require!(
            text.starts_with(PREFIX),
            "that is not a Muster token, which starts with `{PREFIX}`; an admin makes one with `muster token create`"
        );
        decode(&text[PREFIX.len()..])
            .ok_or_else(|| Error::invalid("the token is damaged or cut short").hint("copy it again, whole"))
    }
}

fn decode(encoded: &str) -> Option<Token> {
    let bytes = URL_SAFE_NO_PAD.decode(encoded).ok()?;
    let (body, check) = bytes.split_last_chunk::<CHECK_LENGTH>()?;
    let (authority, rest) = body.split_first_chunk()?;
    let (secret, addresses) = rest.split_first_chunk()?;
    let addresses = str::from_utf8(addresses).ok()?.split(',').map(str::to_owned).collect();
    sha256(body).starts_with(check).then_some(Token { authority: *authority, secret: *secret, addresses })
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_token_survives_wrapping_and_no_damage_goes_unnoticed(
            authority: [u8; 32],
            secret: [u8; 24],
            addresses in prop::collection::vec("[a-z0-9.]{1,20}:[0-9]{1,5}", 1..4),
            place: prop::sample::Index,
        ) {
            let token = Token { authority, secret, addresses };
            let text = token.to_string();
            let (head, tail) = text.split_at(place.index(text.len()));
            let wrapped = format!(" {head}\r\n{tail}\n");
            let altered = format!("{head}{}{}", if tail.starts_with('A') { 'B' } else { 'A' }, &tail[1..]);
            prop_assert!(wrapped.parse::<Token>().is_ok_and(|read| read == token));
            prop_assert!(head.parse::<Token>().is_err());
            prop_assert!(altered.parse::<Token>().is_err());
        }
    }
}
