//! Amounts of US dollars that add up exactly.

use crate::Error;
use crate::base::text::quoted;
use serde::{Deserialize, Serialize};
use std::fmt;
use std::ops::Add;
use std::str::FromStr;

/// In millionths of a dollar.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Money(pub u64);

impl Money {
    pub fn from_dollars(dollars: f64) -> Option<Self> {
        (0.0..=1e9).contains(&dollars).then(|| Self((dollars * 1e6).round() as u64))
    }

    pub fn saturating_sub(self, other: Self) -> Self {
        Self(self.0.saturating_sub(other.0))
    }

    pub fn dollars(self) -> f64 {
        self.0 as f64 / 1e6
    }
}

impl Add for Money {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self(self.0.saturating_add(other.0))
    }
}

impl FromStr for Money {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let number = text.trim().trim_start_matches('$');
        number.parse().ok().and_then(Self::from_dollars).ok_or_else(|| {
            Error::invalid(format!("{} is not an amount of dollars", quoted(text)))
                .hint("write a number, as in 5 or 0.25")
        })
    }
}

/// In cents, or finer where that would show something as nothing.
impl fmt::Display for Money {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let places = match self.0 {
            1..100 => 6,
            100..10_000 => 4,
            _ => 2,
        };
        write!(out, "${:.places$}", self.dollars())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn amounts_are_read_and_shown() {
        for (text, shown) in [("5", "$5.00"), ("$0.29", "$0.29"), ("0.0017", "$0.0017"), ("0", "$0.00")] {
            assert_eq!(text.parse::<Money>().unwrap().to_string(), shown);
        }
        for text in ["-1", "NaN", "inf", "five", ""] {
            assert!(text.parse::<Money>().is_err(), "{text}");
        }
    }
}
