//! Whether a Linux machine runs on a battery.

use anyhow::{Context, Result};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

/// A machine that lists no supply, as a desktop or a virtual one may, is on mains power.
pub(super) fn is_on_battery(folder: &Path) -> Result<bool> {
    let supplies: Vec<PathBuf> = match std::fs::read_dir(folder) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(false),
        listed => {
            let listed = listed.with_context(|| format!("cannot read {}", folder.display()))?;
            listed.flatten().map(|entry| entry.path()).collect()
        }
    };
    let is = |supply: &Path, name: &str, values: &[&str]| {
        std::fs::read_to_string(supply.join(name)).is_ok_and(|value| values.contains(&value.trim()))
    };
    // A mouse has a battery too.
    let own = supplies.iter().filter(|supply| !is(supply, "scope", &["Device"]));
    let (batteries, chargers): (Vec<_>, Vec<_>) =
        own.partition(|supply| is(supply, "type", &["Battery", "UPS"]));
    Ok(batteries.iter().any(|battery| is(battery, "status", &["Discharging"]))
        && !chargers.iter().any(|charger| is(charger, "online", &["1", "2"])))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_machines_own_battery_with_no_charger_counts() {
        let folder = tempfile::tempdir().unwrap();
        let after = |supply: &str, values: &[(&str, &str)]| {
            let supply = folder.path().join(supply);
            std::fs::create_dir_all(&supply).unwrap();
            for (name, value) in values {
                std::fs::write(supply.join(name), format!("{value}\n")).unwrap();
            }
            is_on_battery(folder.path()).unwrap()
        };
        assert!(!is_on_battery(&folder.path().join("absent")).unwrap());
        assert!(!after("mouse", &[("type", "Battery"), ("scope", "Device"), ("status", "Discharging")]));
        assert!(!after("AC", &[("type", "Mains"), ("online", "0")]));
        assert!(after("BAT0", &[("type", "Battery"), ("status", "Discharging")]));
        assert!(!after("usb-c", &[("type", "USB"), ("online", "1")]));
    }
}
