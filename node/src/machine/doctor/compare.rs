//! Sets two surveys side by side, and says what to do about each difference.

use super::survey::{CACHES, Cache, Survey};
use super::tools::{Tool, Version};
use muster_common::base::wire;
use muster_common::config::settings::Settings;
use muster_common::fleet::doctor::{Row, Topic};
use muster_common::fleet::posture::Posture;
use std::collections::BTreeMap;

const ROUTES: &str = "routes";
const PROXY: &str = "proxy";

pub(super) struct Comparison<'a> {
    pub host: &'a Survey,
    pub sandbox: &'a Survey,
    pub posture: Posture,
    pub settings: &'a Settings,
}

/// One column of the table. A list has a line for each item.
fn column(survey: &Survey) -> BTreeMap<(Topic, String), String> {
    let tools = survey.tools.iter().map(|(name, Tool { path, version, .. })| {
        let shown = match version {
            Version::Number(number) => format!("{number} at {path}"),
            Version::Unknown => format!("at {path}"),
            Version::Fails => format!("fails to run, at {path}"),
        };
        (Topic::Tool, name.as_str(), shown)
    });
    let caches = survey.caches.iter().map(|(name, Cache { path, is_writable })| {
        (Topic::Cache, name.as_str(), format!("{}{path}", if *is_writable { "" } else { "read-only, " }))
    });
    let credentials =
        survey.credentials.iter().map(|name| (Topic::Credential, name.as_str(), "present".to_owned()));
    let proxies = survey.proxies.iter().map(|(name, value)| format!("{name}={value}"));
    let routes =
        survey.routes.as_ref().map_or("not known".to_owned(), |routes| wire::strings(routes).join("\n"));
    let rest = [
        (Topic::Path, "PATH", survey.path.join("\n")),
        (Topic::User, "uid", survey.uid.to_string()),
        (Topic::User, "gid", survey.gid.to_string()),
        (Topic::Network, ROUTES, if routes.is_empty() { "loopback only".to_owned() } else { routes }),
        (Topic::Network, PROXY, wire::strings(proxies).join("\n")),
    ];
    let cells = tools.chain(caches).chain(credentials).chain(rest).filter(|(.., shown)| !shown.is_empty());
    cells.map(|(topic, name, shown)| ((topic, name.to_owned()), shown)).collect()
}

pub(super) fn host_alone(host: &Survey) -> Vec<Row> {
    let row = |((topic, name), shown)| Row { topic, name, host: Some(shown), sandbox: None, next_step: None };
    column(host).into_iter().map(row).collect()
}

impl Comparison<'_> {
    pub(super) fn rows(&self) -> Vec<Row> {
        let (host, mut sandbox) = (column(self.host), column(self.sandbox));
        // A survey is given no way out, whereas a job is.
        let onward = self.settings.upstream_proxy.iter().map(|proxy| format!("\nthen {}", proxy.address));
        let proxy = format!("Muster's egress proxy{}", onward.collect::<String>());
        sandbox.insert((Topic::Network, PROXY.to_owned()), proxy);
        if let Some(ceiling) = &self.settings.egress_ceiling {
            let shown =
                if ceiling.is_empty() { "nothing".to_owned() } else { wire::strings(ceiling).join("\n") };
            sandbox.insert((Topic::Network, "egress_ceiling".to_owned()), shown);
        }
        let keys: std::collections::BTreeSet<_> = host.keys().chain(sandbox.keys()).collect();
        let row = |key @ (topic, name): &(Topic, String)| {
            let (host, sandbox) = (host.get(key).cloned(), sandbox.get(key).cloned());
            let next_step = match topic {
                Topic::Tool => self.about_tool(name),
                Topic::Credential => Some(about_credential(name, sandbox.is_some()).to_owned()),
                Topic::Cache => self.about_cache(name),
                _ if host == sandbox => None,
                Topic::Path => Some(self.about_path().to_owned()),
                Topic::User => Some(
                    "a job is not the node's user, and cannot become root; install system packages beforehand".to_owned(),
                ),
                Topic::Network => Some(self.about_network(name).to_owned()),
                Topic::Idle => None,
            };
            Row { topic: *topic, name: name.clone(), host, sandbox, next_step }
        };
        keys.into_iter().map(row).collect()
    }

    fn has_image(&self) -> bool {
        self.posture == Posture::LinuxDockerLandlock
    }

    fn about_tool(&self, name: &str) -> Option<String> {
        let (host, sandbox) = (self.host.tools.get(name), self.sandbox.tools.get(name));
        let Some(host) = host else {
            return sandbox.map(|_| {
                "only jobs with --isolation host lack it; for those, put it on the daemon's PATH".to_owned()
            });
        };
        let way_in = host.way_in(self.posture);
        // Nothing else puts a program into the host sandbox.
        let is_from_home = !self.has_image()
            && self.settings.home_toolchains
            && sandbox.is_some_and(|tool| !tool.is_shown(&self.settings.toolchains));
        match (&host.version, sandbox.map(|tool| &tool.version)) {
            (_, None) if name == "docker" => {
                Some("no confined job can reach a container engine; a job that must needs --isolation host".to_owned())
            }
            (_, None) => Some(format!("only the host has it; if jobs need it, {way_in}")),
            (Version::Fails, Some(Version::Fails)) => None,
            (Version::Fails, _) => Some("it fails for the daemon; mend it there if jobs with --isolation host need it".to_owned()),
            (_, Some(Version::Fails)) if is_from_home => Some(
                "it fails in the sandbox; its version must lie in the folder of rustup, nvm or pyenv, and every user \
                 must be able to read it"
                    .to_owned(),
            ),
            (_, Some(Version::Fails)) if !self.has_image() => Some(
                "it fails in the sandbox; add the folders that it needs to the node's `toolchains` setting, and give \
                 the variables that name them with --env"
                    .to_owned(),
            ),
            (_, Some(Version::Fails)) => Some("it fails in the image; install it there so that any user can run it".to_owned()),
            (Version::Number(ours), Some(Version::Number(theirs))) if ours != theirs && is_from_home => Some(
                "jobs get the default version of the user's rustup, nvm or pyenv; change that default, or set the \
                 node's `home_toolchains` to false"
                    .to_owned(),
            ),
            (Version::Number(ours), Some(Version::Number(theirs))) if ours != theirs => {
                Some(format!("jobs get another version; for the host's, {way_in}"))
            }
            _ => None,
        }
    }

    fn about_cache(&self, name: &str) -> Option<String> {
        let (_, variable, _) = CACHES.iter().find(|(known, ..)| *known == name)?;
        Some(match self.sandbox.caches.get(name) {
            Some(Cache { is_writable: false, .. }) => {
                format!(
                    "jobs cannot write to it; move it with --env {variable}=/job/home/{}",
                    name.replace(' ', "-")
                )
            }
            _ => "each job starts with an empty cache, unless --cache keeps it; let it reach the registry with \
                  --allow, or with `muster repo set --setup-allow`"
                .to_owned(),
        })
    }

    fn about_path(&self) -> &'static str {
        match self.has_image() {
            true => "a job gets the image's PATH; change it there, or with --env PATH=…",
            false => {
                "a job's PATH has only system folders, the user's rustup, nvm and pyenv, and the node's `toolchains`; list there what it lacks"
            }
        }
    }

    fn about_network(&self, name: &str) -> &'static str {
        let host_has_proxy = self.host.proxies.keys().any(|name| !name.eq_ignore_ascii_case("NO_PROXY"));
        match name {
            ROUTES => "a job has no route and no DNS; its programs must use HTTPS_PROXY, which ssh does not",
            PROXY if host_has_proxy && self.settings.upstream_proxy.is_none() => {
                "the host uses a proxy, and jobs' traffic does not; if it must, set the node's `upstream_proxy`"
            }
            PROXY => "a job reaches only what its rules allow; add to them with --allow",
            _ => "no job on this node reaches more, whatever its rules; widen the node's setting if one must",
        }
    }
}

fn about_credential(name: &str, is_in_sandbox: bool) -> &'static str {
    match (is_in_sandbox, name.starts_with('~')) {
        (true, _) => "every job can read it; take it out of the image, and use `muster secret set`",
        (false, true) => {
            "jobs cannot see the host's logins; store a token with `muster secret set`, and give it with --secret"
        }
        (false, false) => {
            "jobs do not inherit it; store it with `muster secret set`, and give it with --secret"
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use Posture::{LinuxDockerLandlock, LinuxLandlock};

    fn with_cargo(version: Option<Version>) -> Survey {
        let path = "/home/ci/tools/cargo".to_owned();
        let tool =
            |version| ("cargo".to_owned(), Tool { path: path.clone(), real_path: path.clone(), version });
        Survey { tools: version.map(tool).into_iter().collect(), ..Survey::default() }
    }

    fn next_step(host: &Survey, sandbox: &Survey, posture: Posture, name: &str) -> Option<String> {
        let rows = Comparison { host, sandbox, posture, settings: &Settings::default() }.rows();
        rows.into_iter().find(|row| row.name == name).unwrap().next_step
    }

    #[test]
    fn a_tool_differs_by_presence_version_or_failure() {
        let number = |number: &str| Some(Version::Number(number.to_owned()));
        for (host, sandbox, posture, expected) in [
            (number("1.2"), number("1.2"), LinuxLandlock, None),
            (number("1.2"), Some(Version::Unknown), LinuxLandlock, None),
            (number("1.2"), None, LinuxLandlock, Some("add /home/ci/tools to the node's `toolchains`")),
            (number("1.2"), None, LinuxDockerLandlock, Some("install it in the image")),
            (number("1.2"), number("1.3"), LinuxDockerLandlock, Some("another version")),
            (number("1.2"), Some(Version::Fails), LinuxLandlock, Some("fails in the sandbox")),
            (Some(Version::Fails), number("1.2"), LinuxDockerLandlock, Some("fails for the daemon")),
            (None, number("1.2"), LinuxDockerLandlock, Some("--isolation host")),
        ] {
            let step = next_step(&with_cargo(host), &with_cargo(sandbox), posture, "cargo");
            assert_eq!(step.is_some(), expected.is_some(), "{step:?}");
            assert!(step.iter().zip(expected).all(|(step, expected)| step.contains(expected)), "{step:?}");
        }
    }

    #[test]
    fn what_an_image_sets_is_pointed_out() {
        let cache = Cache { path: "/usr/local/cargo".to_owned(), is_writable: false };
        let image = Survey {
            caches: [("cargo".to_owned(), cache)].into(),
            credentials: ["NPM_TOKEN".to_owned()].into(),
            ..Survey::default()
        };
        let step = |name| next_step(&Survey::default(), &image, LinuxDockerLandlock, name);
        assert!(step("cargo").unwrap().contains("--env CARGO_HOME=/job/home/cargo"));
        assert!(step("NPM_TOKEN").unwrap().contains("every job can read it"));
        assert_eq!(step("uid"), None);
    }
}
