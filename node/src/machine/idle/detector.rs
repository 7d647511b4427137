//! One look at the hours, the power and the owner's input.

use super::devices::Devices;
use super::{logind, macos, power, program, terminals};
use anyhow::{Context, Result, bail};
use humantime::format_duration;
use jiff::{Timestamp, Zoned};
use muster_common::base::text::{one_line, shorten};
use muster_common::base::wire;
use muster_common::config::settings::Settings;
use std::path::Path;

const DEVICES: &str = "/dev/input";
const POWER_SUPPLIES: &str = "/sys/class/power_supply";

pub(super) enum Finding {
    Idle,
    /// With why, in words that do not change from one look to the next.
    InUse(String),
}

/// The latest sign of a person.
pub(super) struct LastActivity {
    pub at: Timestamp,
    /// Words that "in the last 10m" can follow.
    pub what: String,
}

#[derive(Default)]
pub(crate) struct IdleDetector {
    devices: Devices,
    /// In milliseconds of uptime.
    pub(super) in_use_since: Option<u64>,
}

impl IdleDetector {
    /// Fails if it cannot tell.
    pub(super) async fn look(&mut self, settings: &Settings) -> Result<Finding> {
        if settings.idle_probe.is_none() {
            // Events that were left waiting would count as new when the hours begin.
            let _ = self.devices.last_input(Path::new(DEVICES));
        }
        let (hours, now) = (&settings.idle_hours, Zoned::now());
        if !hours.is_empty() && !hours.iter().any(|hours| hours.contains(now.datetime())) {
            return Ok(Finding::InUse(format!("it works only {}", wire::strings(hours).join(" and "))));
        }
        if !settings.idle_on_battery && is_on_battery().await? {
            return Ok(Finding::InUse("it is on battery power".to_owned()));
        }
        if let Some(probe) = &settings.idle_probe {
            return ask(probe).await;
        }
        let is_recent = |sign: &LastActivity| {
            // A time in the future is recent too: the clock has been set back.
            sign.at.checked_add(settings.idle_after).map_or(true, |until| until > now.timestamp())
        };
        let mut sign = self.last_user_input().await?.filter(is_recent);
        if sign.is_none() {
            sign = terminals::last_input().await?.filter(is_recent);
        }
        Ok(sign.map_or(Finding::Idle, |LastActivity { what, .. }| {
            Finding::InUse(format!("{what} in the last {}", format_duration(settings.idle_after)))
        }))
    }

    async fn last_user_input(&mut self) -> Result<Option<LastActivity>> {
        if cfg!(target_os = "macos") {
            return macos::last_input().await.map(Some);
        }
        match self.devices.last_input(Path::new(DEVICES)) {
            Ok(sign) => Ok(Some(sign)),
            Err(no_devices) => match logind::last_use().await {
                Err(no_logind) => bail!(
                    "set `idle_probe`, or let it read input devices ({no_devices:#}) or ask logind ({no_logind:#})"
                ),
                sign => sign,
            },
        }
    }

    /// What tells it of input, and how to do better.
    pub(super) fn watched(&mut self, settings: &Settings) -> (&'static str, Option<&'static str>) {
        if settings.idle_probe.is_some() {
            ("its idle_probe", None)
        } else if cfg!(target_os = "macos") || self.devices.last_input(Path::new(DEVICES)).is_ok() {
            ("keyboards, pointers and terminals", None)
        } else {
            let advice = "a desktop that never tells logind that it is idle keeps the node in use; then add the \
                          node's user to the group `input`, or set `idle_probe`";
            ("logind's desktops, and terminals", Some(advice))
        }
    }
}

async fn is_on_battery() -> Result<bool> {
    if cfg!(target_os = "macos") {
        macos::is_on_battery().await
    } else {
        power::is_on_battery(Path::new(POWER_SUPPLIES))
    }
}

async fn ask(probe: &str) -> Result<Finding> {
    let answer = program::run("/bin/sh", &["-c", probe]).await.context("its idle_probe failed")?;
    match answer.status.code() {
        Some(0) => Ok(Finding::Idle),
        Some(1) => Ok(Finding::InUse(match program::first_line(&answer.stdout) {
            Some(why) => one_line(&shorten(&why, 200)),
            None => "its idle_probe says so".to_owned(),
        })),
        _ => bail!("its idle_probe must exit with 0 or 1, and {}", program::complaint(&answer)),
    }
}
