//! What desktops tell logind, which any user may ask. Each session is asked by itself, because the hint for the whole
//! machine is never idle while anything keeps it awake, or a session has no way to say.

use super::detector::LastActivity;
use super::program;
use anyhow::Result;
use jiff::Timestamp;

const PROPERTIES: [&str; 5] = ["Type", "Class", "Active", "IdleHint", "IdleSinceHint"];

/// `None` if nobody is logged in to a desktop.
pub(super) async fn last_use() -> Result<Option<LastActivity>> {
    // A session may end between the two questions.
    match ask().await {
        Err(_) => ask().await,
        sign => sign,
    }
}

async fn ask() -> Result<Option<LastActivity>> {
    let listed = program::output("loginctl", &["list-sessions", "--no-legend"]).await?;
    let sessions: Vec<_> = listed.lines().filter_map(|line| line.split_whitespace().next()).collect();
    if sessions.is_empty() {
        return Ok(None);
    }
    let mut arguments = vec!["show-session"];
    arguments.extend(PROPERTIES.into_iter().flat_map(|property| ["--property", property]).chain(sessions));
    let at = last_use_in(&program::output("loginctl", &arguments).await?, Timestamp::now());
    Ok(at.map(|at| LastActivity { at, what: "logind says that its desktop was in use".to_owned() }))
}

/// A desktop says that it is idle some minutes after the last input, so this errs on the owner's side.
fn last_use_in(sessions: &str, now: Timestamp) -> Option<Timestamp> {
    let last_use = |session: &str| {
        let property =
            |name: &str| session.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix('='));
        let is_a_persons_desktop = matches!(property("Type"), Some("x11" | "wayland" | "mir"))
            && property("Class") != Some("greeter")
            && property("Active") != Some("no");
        let idle_since = property("IdleSinceHint").filter(|_| property("IdleHint") == Some("yes"));
        let idle_since = idle_since.and_then(|time| Timestamp::from_microsecond(time.parse().ok()?).ok());
        is_a_persons_desktop.then_some(idle_since.unwrap_or(now))
    };
    sessions.split("\n\n").filter_map(last_use).max()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn session(kind: &str, class: &str, active: &str, idle: &str) -> String {
        format!("Type={kind}\nClass={class}\nActive={active}\nIdleHint={idle}\nIdleSinceHint=5000000\n\n")
    }

    #[test]
    fn only_a_persons_desktop_in_the_foreground_counts() {
        let now = Timestamp::from_second(99).unwrap();
        let last_use = |sessions: &str| last_use_in(sessions, now).map(Timestamp::as_second);
        let others = session("wayland", "greeter", "yes", "no")
            + &session("unspecified", "manager", "yes", "no")
            + &session("tty", "user", "yes", "no")
            + &session("x11", "user", "no", "no");
        assert_eq!(last_use(&others), None);
        let idle = others + &session("wayland", "user", "yes", "yes");
        assert_eq!(last_use(&idle), Some(5));
        assert_eq!(last_use(&(idle + &session("x11", "user", "yes", "no"))), Some(99));
        assert_eq!(last_use("Type=x11\n"), Some(99));
    }
}
