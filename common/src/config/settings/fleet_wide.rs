//! Settings that are the fleet's policy. A hub that takes over keeps those of them that it was not given itself.

use super::Settings;
use crate::Error;
use figment::value::{Dict, Value};

const NAMES: [&str; 21] = [
    "agent_max_cost",
    "agent_max_tokens",
    "agent_timeout",
    "agents",
    "daily_budget",
    "keep_audit",
    "keep_events",
    "keep_logs",
    "keep_results",
    "lease",
    "max_agents",
    "max_log_size",
    "max_queued_jobs",
    "max_repository_size",
    "max_request_rate",
    "max_result_size",
    "node_certificate_lifetime",
    "poll_every",
    "prepare_ahead",
    "prepare_every",
    "prices",
];
/// Leaving a setting out would keep the fleet's value, so this word asks for the default.
const DEFAULT: &str = "default";

/// Those that were given, as they were written.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct FleetWide(Dict);

impl Settings {
    pub(super) fn give(&mut self, name: &str, value: &Value) -> Result<(), Error> {
        if NAMES.contains(&name) {
            self.fleet_wide.0.insert(name.to_owned(), value.clone());
            if value.as_str() == Some(DEFAULT) {
                return Ok(());
            }
        }
        self.set(name, value)
    }

    /// As JSON, which is a stored format.
    pub fn fleet_wide(&self) -> String {
        serde_json::json!(self.fleet_wide.0).to_string()
    }

    /// Takes what it lacks from an earlier hub's [`Self::fleet_wide`].
    pub fn inherit(&mut self, earlier: &str) -> Result<(), Error> {
        let earlier: Dict =
            serde_json::from_str(earlier).map_err(|error| Error::invalid(error.to_string()))?;
        for (name, value) in earlier {
            if !self.fleet_wide.0.contains_key(&name) {
                self.give(&name, &value).map_err(|fault| {
                    Error::invalid(format!("the fleet's `{name}`, from another hub: {fault}"))
                })?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hub_keeps_the_policy_that_it_was_not_given_and_hands_it_on() {
        let read = |toml| Settings::read("muster.toml", toml, std::iter::empty()).unwrap();
        let first =
            read("keep_logs = '9h'\nkeep_audit = '9h'\nmax_agents = 3\ndaily_budget = 2.5\nslots = 2");
        let (mut second, mut third) = (read("keep_audit = '1h'\nmax_agents = 'default'"), read(""));
        second.inherit(&first.fleet_wide()).unwrap();
        third.inherit(&second.fleet_wide()).unwrap();
        assert_eq!((third.keep_logs, third.daily_budget), (first.keep_logs, first.daily_budget));
        assert_eq!((third.keep_audit.as_secs(), third.max_agents, third.slots), (3600, None, None));
        assert!(NAMES.iter().all(|name| crate::config::settings::NAMES.contains(name)));
    }
}
