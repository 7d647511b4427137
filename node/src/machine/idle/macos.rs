//! What a Mac says of its input and its power. Neither takes a permission.

use super::detector::LastActivity;
use super::program;
use anyhow::{Context, Result};
use jiff::Timestamp;
use std::time::Duration;

pub(super) async fn last_input() -> Result<LastActivity> {
    let registry = program::output("/usr/sbin/ioreg", &["-r", "-d", "1", "-c", "IOHIDSystem"]).await?;
    let at = Timestamp::now().checked_sub(idle_time(&registry)?)?;
    Ok(LastActivity { at, what: "its keyboard or pointer was used".to_owned() })
}

pub(super) async fn is_on_battery() -> Result<bool> {
    draws_from_battery(&program::output("/usr/bin/pmset", &["-g", "batt"]).await?)
}

fn idle_time(registry: &str) -> Result<Duration> {
    let nanoseconds = |line: &str| line.split_once("\"HIDIdleTime\" = ")?.1.trim().parse().ok();
    let least = registry.lines().filter_map(nanoseconds).min();
    least.map(Duration::from_nanos).context("`ioreg` shows no HIDIdleTime; set `idle_probe`")
}

fn draws_from_battery(report: &str) -> Result<bool> {
    let source = report.split_once("drawing from '").and_then(|(_, rest)| rest.split_once('\''));
    let (source, _) = source.context("`pmset` names no source of power; set `idle_on_battery = true`")?;
    Ok(source != "AC Power")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_idle_time_is_in_nanoseconds_and_none_is_an_error() {
        let registry = r#"+-o IOHIDSystem  <class IOHIDSystem, id 0x1000004d2, registered, matched, active>
    {
      "HIDIdleTimeDelta" = 7
      "HIDParameters" = {"HIDClickTime"=500000000,"HIDKeyRepeat"=83333333}
      "HIDIdleTime" = 612500000000
    }
"#;
        assert_eq!(idle_time(registry).unwrap(), Duration::from_millis(612_500));
        let two = format!("{registry}    | |   \"HIDIdleTime\" = 41\n");
        assert_eq!(idle_time(&two).unwrap(), Duration::from_nanos(41));
        assert!(idle_time("").is_err() && idle_time("\"HIDIdleTime\" = <00ca9a3b>").is_err());
    }

    #[test]
    fn only_ac_power_is_mains_power() {
        let report = |source| {
            format!(
                "Now drawing from '{source}'\n -InternalBattery-0 (id=42)\t80%; charging; present: true\n"
            )
        };
        assert!(!draws_from_battery(&report("AC Power")).unwrap());
        assert!(draws_from_battery(&report("Battery Power")).unwrap());
        assert!(draws_from_battery(&report("UPS Power")).unwrap());
        assert!(draws_from_battery("No batteries\n").is_err());
    }
}
