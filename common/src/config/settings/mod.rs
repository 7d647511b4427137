//! Settings: defaults, then `muster.toml`, then `MUSTER_*` variables. The command line puts its flags on top.

mod fleet_wide;
mod hours;
pub mod values;

use crate::Error;
use crate::agent::Agents;
use crate::agent::usage::{Money, Prices};
use crate::base::home::Home;
use crate::base::text::quoted;
use crate::base::{files, user_text};
use crate::fleet::posture::AllowHost;
use crate::job::spec::Labels;
use crate::network::Rule;
use figment::Figment;
use figment::providers::{Format, Serialized, Toml};
use figment::value::{Dict, Value};
use std::path::PathBuf;
use std::time::Duration;

crate::string_enum! {
    pub enum ExecutorChoice { Auto, Docker, Host }
}

crate::string_enum! {
    pub enum When { Always, Idle }
}

crate::string_enum! {
    pub enum LogLevel { Error, Warn, Info, Debug }
}

crate::string_enum! {
    pub enum LogFormat { Text, Json }
}

/// Declares each setting once: its name, type, default, and the function that reads its value.
macro_rules! settings {
    ($($(#[$meta:meta])* $name:ident: $type:ty = $default:expr, $read:expr;)+) => {
        #[derive(Debug, Clone, PartialEq)]
        pub struct Settings {
            $($(#[$meta])* pub $name: $type,)+
            pub fleet_wide: fleet_wide::FleetWide,
        }

        impl Default for Settings {
            fn default() -> Self {
                Self { $($name: $default,)+ fleet_wide: Default::default() }
            }
        }

        pub const NAMES: &[&str] = &[$(stringify!($name)),+];

        impl Settings {
            fn set(&mut self, name: &str, value: &Value) -> Result<(), Error> {
                match name {
                    $(stringify!($name) => self.$name = $read(value)?.into(),)+
                    _ => return Err(unknown(name)),
                }
                Ok(())
            }
        }
    };
}

settings! {
    log_level: LogLevel = LogLevel::Info, scalar(|text| values::word::<LogLevel>(text, "log level"));
    log_format: LogFormat = LogFormat::Text, scalar(|text| values::word::<LogFormat>(text, "log format"));
    max_daemon_log_size: u64 = 64 << 20, scalar(values::size);
    min_free_disk: u64 = 1 << 30, scalar(values::size);

    listen: Option<String> = None, scalar(values::address);
    advertise: Vec<String> = Vec::new(), list(values::address);
    console: Option<String> = None, scalar(values::address);
    /// Where browsers find the console. Without `console_certificate`, it declares a reverse proxy.
    console_url: Option<String> = None, scalar(values::https_origin);
    console_certificate: Option<PathBuf> = None, scalar(values::path);
    console_key: Option<PathBuf> = None, scalar(values::path);
    /// With it, people sign in by OpenID Connect.
    oidc_issuer: Option<String> = None, scalar(values::secure_url);
    oidc_client_id: Option<String> = None, scalar(values::any_text);
    oidc_client_secret: Option<values::Hidden> = None, scalar(|text| Ok(values::Hidden(text.trim().to_owned())));
    /// Beside `openid`.
    oidc_scopes: Vec<String> = vec!["profile".to_owned(), "groups".to_owned()], list(values::any_text);
    oidc_name_claim: String = "preferred_username".to_owned(), scalar(values::any_text);
    oidc_groups_claim: String = "groups".to_owned(), scalar(values::any_text);
    /// The provider's groups that give each role on the hub.
    oidc_admins: Vec<String> = Vec::new(), list(values::any_text);
    oidc_submitters: Vec<String> = Vec::new(), list(values::any_text);
    oidc_viewers: Vec<String> = Vec::new(), list(values::any_text);
    oidc_renew_every: Duration = Duration::from_secs(300), scalar(values::duration);
    /// How long a sign-in lasts that the provider does not renew.
    oidc_lifetime: Duration = Duration::from_secs(3600), scalar(values::duration);
    database: Option<values::Hidden> = None, scalar(values::database);
    blobs: Option<String> = None, scalar(values::bucket);
    master_key: Option<values::Hidden> = None, scalar(values::master_key);
    master_key_file: Option<PathBuf> = None, scalar(values::path);
    /// How long a leader may be silent before another hub takes over.
    leader_lease: Duration = Duration::from_secs(5), scalar(values::leader_lease);
    /// How long a node may be away before its jobs count as lost.
    lease: Duration = Duration::from_secs(300), scalar(values::duration);
    node_certificate_lifetime: Duration = Duration::from_secs(24 * 3600), scalar(values::duration);
    max_log_size: u64 = 4 << 30, scalar(values::size);
    max_result_size: u64 = 2 << 30, scalar(values::size);
    max_repository_size: u64 = 20 << 30, scalar(values::size);
    max_queued_jobs: u32 = 100_000, scalar(|text| values::whole_number(text, 1..=100_000_000));
    /// A second, for each caller.
    max_request_rate: u32 = 2000, scalar(|text| values::whole_number(text, 1..=10_000_000));
    keep_logs: Duration = Duration::from_secs(90 * 24 * 3600), scalar(values::duration);
    keep_results: Duration = Duration::from_secs(90 * 24 * 3600), scalar(values::duration);
    keep_events: Duration = Duration::from_secs(7 * 24 * 3600), scalar(values::duration);
    keep_audit: Duration = Duration::from_secs(366 * 24 * 3600), scalar(values::duration);
    agents: Agents = Agents::default(), Agents::read;
    prices: Prices = Prices::default(), Prices::read;
    daily_budget: Option<Money> = None, scalar(values::cost);
    /// The limits of an agent job that gives none. The tokens are those of models that have no price.
    agent_max_cost: Option<Money> = Money::from_dollars(10.0), scalar(or_none(values::cost));
    agent_max_tokens: Option<u64> = Some(20_000_000), scalar(or_none(values::tokens));
    agent_timeout: Option<Duration> = Some(Duration::from_secs(4 * 3600)), scalar(or_none(values::duration));
    max_agents: Option<u32> = None, scalar(|text| values::whole_number(text, 1..=1_000_000));

    executor: ExecutorChoice = ExecutorChoice::Auto, scalar(values::executor);
    image: Option<String> = None, scalar(values::image);
    docker_host: Option<String> = None, scalar(values::any_text);
    build_timeout: Duration = Duration::from_secs(3600), scalar(values::duration);
    /// How many images that were built from Dockerfiles are kept.
    built_images: u32 = 10, scalar(|text| values::whole_number(text, 1..=10_000));
    slots: Option<u32> = None, scalar(values::slots);
    /// In thousandths of a CPU.
    cpus: Option<u64> = None, scalar(values::millicpus);
    memory: Option<u64> = None, scalar(values::size);
    max_processes: u32 = 4096, scalar(|text| values::whole_number(text, 8..=4_000_000));
    /// Whether the node makes cgroups for its host sandboxes.
    cgroups: bool = true, scalar(values::switch);
    labels: Labels = Labels::new(), labels;
    allow_host: Option<AllowHost> = None, |value| AllowHost::try_from(list(values::any_text)(value)?);
    toolchains: Vec<PathBuf> = Vec::new(), list(values::path);
    /// Whether the host sandbox shows the user's rustup, nvm and pyenv.
    home_toolchains: bool = true, scalar(values::switch);
    /// Of all the repositories' caches together.
    cache_size: u64 = 20 << 30, scalar(values::size);
    /// How many sandboxes are kept started for the next jobs, and how many trees checked out.
    spares: u32 = 4, scalar(|text| values::whole_number(text, 0..=1000));
    attest_every: Duration = Duration::from_secs(600), scalar(values::duration);
    /// Mirrors and caches.
    keep_unused: Duration = Duration::from_secs(30 * 24 * 3600), scalar(values::duration);
    egress_ceiling: Option<Vec<Rule>> = None, list(str::parse::<Rule>);
    upstream_proxy: Option<values::Proxy> = None, scalar(values::proxy);
    /// Files of certificates to trust beside the system's.
    extra_ca: Vec<PathBuf> = Vec::new(), list(values::path);
    when: When = When::Always, scalar(|text| values::word::<When>(text, "time to work"));
    idle_after: Duration = Duration::from_secs(600), scalar(values::duration);
    idle_hours: Vec<hours::Hours> = Vec::new(), list(str::parse::<hours::Hours>);
    idle_on_battery: bool = false, scalar(values::switch);
    /// A shell command that takes the place of watching for input.
    idle_probe: Option<String> = None, scalar(values::command);
    /// Longer than `idle_after`, so that one touch of the mouse moves nothing.
    idle_move_after: Duration = Duration::from_secs(900), scalar(values::duration);
    keep_awake: Option<bool> = None, scalar(values::switch);
    checkpoint_every: Duration = Duration::from_secs(60), scalar(values::duration);
    /// How often the hub looks at a forge, for each trigger and each open pull request.
    poll_every: Duration = Duration::from_secs(15), scalar(values::duration);
    prepare_ahead: bool = true, scalar(values::switch);
    prepare_every: Duration = Duration::from_secs(300), scalar(values::duration);
    /// The time between TERM and KILL.
    grace: Duration = Duration::from_secs(10), scalar(values::duration);
    /// Whom confined jobs run as when the node is root.
    job_uid: u32 = 61000, scalar(|text| values::whole_number(text, 1..=2_000_000_000));
    max_landlock_abi: Option<u32> = None, scalar(|text| values::whole_number(text, 1..=1000));
}

impl Settings {
    pub fn keeps_awake(&self) -> bool {
        self.keep_awake.unwrap_or(self.when == When::Idle)
    }

    pub fn load(home: &Home) -> Result<Self, Error> {
        let path = home.settings_file();
        let file = files::read_if_present(&path).map_err(|error| Error::invalid(format!("{error:#}")))?;
        let text = user_text::plain(&path.display().to_string(), &file.unwrap_or_default())?;
        let variables = std::env::vars_os()
            .map(|(name, value)| (name.to_string_lossy().into_owned(), value.to_string_lossy().into_owned()));
        Self::read(&path.display().to_string(), &text, variables)
    }

    /// Where Docker Engine listens. It is a path unless the setting or `DOCKER_HOST` names no unix socket.
    pub fn docker_socket(&self) -> String {
        let from_environment = || std::env::var("DOCKER_HOST").ok().filter(|host| !host.is_empty());
        let host =
            self.docker_host.clone().or_else(from_environment).unwrap_or("/var/run/docker.sock".to_owned());
        host.strip_prefix("unix://").unwrap_or(&host).to_owned()
    }

    fn read(
        file_name: &str,
        toml: &str,
        variables: impl Iterator<Item = (String, String)>,
    ) -> Result<Self, Error> {
        let mut overrides = Dict::new();
        for (variable, value) in variables {
            let Some(name) = variable.strip_prefix("MUSTER_").map(str::to_lowercase) else { continue };
            match nearest(&name) {
                Some(known) if known != name && !is_other_variable(&name) => {
                    let meant = known.to_uppercase();
                    return Err(Error::invalid(format!("{variable} is not a setting"))
                        .hint(format!("did you mean MUSTER_{meant}?")));
                }
                Some(known) if known == name && !value.is_empty() => {
                    drop(overrides.insert(name, value.into()))
                }
                _ => {}
            }
        }
        let merged: Dict = Figment::from(Toml::string(toml))
            .merge(Serialized::defaults(&overrides))
            .extract()
            .map_err(|error| {
                let hint = invisible_character(toml).unwrap_or_default();
                Error::invalid(format!("{file_name}: {}{hint}", without_secrets(&error.kind.to_string())))
            })?;
        let mut settings = Self::default();
        for (name, value) in &merged {
            settings.give(name, value).map_err(|fault| {
                Error::invalid(match (overrides.contains_key(name), NAMES.contains(&name.as_str())) {
                    (true, _) => format!("MUSTER_{}: {fault}", name.to_uppercase()),
                    (false, true) => format!("{file_name}: {name}: {fault}"),
                    (false, false) => format!("{file_name}: {fault}"),
                })
            })?;
        }
        Ok(settings)
    }
}

/// The parser's message quotes the line at fault.
fn without_secrets(message: &str) -> String {
    let lines = message.trim_end().lines().map(|line| {
        let quoted = line.split_once(" | ").map_or("", |(_, quoted)| quoted);
        match ["master_key", "database", "upstream_proxy", "oidc_client_secret"]
            .iter()
            .find(|name| quoted.contains(*name))
        {
            Some(name) => line.replace(quoted, &format!("{name} = (not shown; is it in quotes?)")),
            None => line.to_owned(),
        }
    });
    lines.collect::<Vec<_>>().join("\n")
}

/// The parser points at such a character, and the reader sees nothing wrong there.
pub(crate) fn invisible_character(toml: &str) -> Option<String> {
    toml.lines().zip(1..).find_map(|(line, number)| {
        let odd_space = line.chars().take_while(|c| *c != '#').find(|c| c.is_whitespace() && !c.is_ascii());
        if line.contains('\r') {
            Some(format!(
                "\nLine {number} ends in a lone carriage return; save the file with LF or CRLF line ends."
            ))
        } else {
            odd_space.map(|space| {
                format!(
                    "\nLine {number} holds U+{:04X}, which only looks like a space; type a plain one.",
                    space as u32
                )
            })
        }
    })
}

fn is_other_variable(name: &str) -> bool {
    ["home", "job_id", "attempt"].contains(&name)
}

/// The setting that `name` is, or is a slip of the finger away from.
fn nearest(name: &str) -> Option<&'static str> {
    let name = name.to_lowercase().replace('-', "_");
    let distances = NAMES
        .iter()
        .filter(|_| name.len() <= crate::base::wire::MAX_WORD)
        .map(|known| (strsim::damerau_levenshtein(known, &name), *known));
    distances.min().filter(|(distance, known)| *distance <= 1 + known.len() / 8).map(|(_, known)| known)
}

fn unknown(name: &str) -> Error {
    Error::invalid(match nearest(name) {
        Some(known) => format!("{} is not a setting; did you mean `{known}`?", quoted(name)),
        None => format!(
            "{} is not a setting; they stand at the top level, and are {}",
            quoted(name),
            NAMES.join(", ")
        ),
    })
}

/// Reads one value the same way whether it was written as a number or as text.
fn scalar<T>(parse: impl Fn(&str) -> Result<T, Error>) -> impl Fn(&Value) -> Result<T, Error> {
    move |value| match value {
        Value::String(_, text) => parse(text),
        Value::Num(..) | Value::Bool(..) => parse(&serde_json::to_string(value).unwrap_or_default()),
        _ => Err(Error::invalid("give one value, not a list or a table")),
    }
}

fn or_none<T>(parse: impl Fn(&str) -> Result<T, Error>) -> impl Fn(&str) -> Result<Option<T>, Error> {
    move |text| if text.eq_ignore_ascii_case("none") { Ok(None) } else { parse(text).map(Some) }
}

/// Reads an array, or text with commas between the items.
fn list<T>(parse: impl Fn(&str) -> Result<T, Error>) -> impl Fn(&Value) -> Result<Vec<T>, Error> {
    move |value| match value {
        Value::Array(_, items) => items.iter().map(scalar(&parse)).collect(),
        Value::String(_, text) => {
            text.split(',').map(str::trim).filter(|item| !item.is_empty()).map(&parse).collect()
        }
        _ => Err(Error::invalid(r#"give a list, as in ["a", "b"]"#.to_owned())),
    }
}

fn labels(value: &Value) -> Result<Labels, Error> {
    let label = |(key, value): (&String, &Value)| {
        // A setting that is written below `[labels]` lands in that table, where it would do nothing.
        crate::require!(
            !NAMES.contains(&key.as_str()),
            "`{key}` is a setting, and stands inside the labels table; move it above `[labels]`"
        );
        Ok((key.clone(), scalar(values::any_text)(value)?))
    };
    let labels = match value {
        Value::Dict(_, table) => table.iter().map(label).collect::<Result<_, Error>>()?,
        other => list(values::key_value)(other)?.into_iter().collect(),
    };
    crate::job::spec::check_labels(&labels)?;
    Ok(labels)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(toml: &str, variables: &[(&str, &str)]) -> Result<Settings, String> {
        let variables = variables.iter().map(|(name, value)| (name.to_string(), value.to_string()));
        Settings::read("muster.toml", toml, variables).map_err(|fault| fault.to_string())
    }

    #[test]
    fn variables_win_over_the_file_and_the_file_over_defaults() {
        let toml = "\u{feff}slots = 3\r\ncpus = 1.5\r\nmemory = '2GiB'\r\n[labels]\r\ngpu = true\r\n";
        let settings = read(toml, &[("MUSTER_SLOTS", "5"), ("MUSTER_ALLOW_HOST", "ops, @admins")]).unwrap();
        assert_eq!((settings.slots, settings.cpus, settings.memory), (Some(5), Some(1500), Some(2 << 30)));
        assert_eq!(settings.labels, Labels::from([("gpu".into(), "true".into())]));
        assert_eq!(settings.allow_host.unwrap().entries(), ["ops", "@admins"]);
        assert_eq!(settings.lease, Settings::default().lease);
    }

    #[test]
    fn a_mistake_is_named_with_its_place_and_its_mend() {
        for (toml, variables, expected) in [
            ("slot = 3", &[][..], "muster.toml: `slot` is not a setting; did you mean `slots`?"),
            ("allow-host = []", &[], "did you mean `allow_host`?"),
            ("[node]\nslots = 1", &[], "top level"),
            ("[labels]\nslots = 1", &[], "move it above"),
            ("slots = 0", &[], "muster.toml: slots: `0` is not a whole number from 1"),
            ("lease = 30", &[], "as in 30s"),
            ("slots = ", &[], "line 1"),
            ("cpus = 1\r\nslots =\u{a0}1", &[], "Line 2 holds U+00A0"),
            ("cpus = 1\rslots = 1\r", &[], "lone carriage return"),
            (
                "[agents.claude]\nprogam = 'x'",
                &[],
                "muster.toml: agents: `claude`: `progam` is not a known key",
            ),
            ("[prices.'gpt-5.5']\ninput = 'x'", &[], "muster.toml: prices: `gpt-5.5`: input: give the"),
            ("", &[("MUSTER_EXECUTER", "host")], "did you mean MUSTER_EXECUTOR?"),
            ("", &[("MUSTER_EXECUTOR", "podman")], "MUSTER_EXECUTOR: Podman"),
        ] {
            let fault = read(toml, variables).unwrap_err();
            assert!(fault.contains(expected), "{fault}");
        }
    }

    #[test]
    fn variables_that_are_not_settings_are_left_alone() {
        let variables =
            [("MUSTER_HOME", "/x"), ("MUSTER_JOB_ID", "a"), ("MUSTER_BINARY", "b"), ("MUSTER_IMAGE", "")];
        assert_eq!(read("", &variables), Ok(Settings::default()));
    }
}
