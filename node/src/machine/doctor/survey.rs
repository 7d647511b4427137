//! The helper that reports what a process finds around it. It opens no credential and sends no packet.

use super::tools::{self, Tool};
use crate::base::resources::routes;
use anyhow::Result;
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};
use std::io::Write;
use std::path::{Path, PathBuf};

/// Each cache's name, the variable that moves it, and its usual places in the home.
pub(super) const CACHES: [(&str, &str, &[&str]); 8] = [
    ("cargo", "CARGO_HOME", &[".cargo"]),
    ("go build", "GOCACHE", &[".cache/go-build", "Library/Caches/go-build"]),
    ("go modules", "GOMODCACHE", &["go/pkg/mod"]),
    ("gradle", "GRADLE_USER_HOME", &[".gradle"]),
    ("npm", "npm_config_cache", &[".npm"]),
    ("pip", "PIP_CACHE_DIR", &[".cache/pip", "Library/Caches/pip"]),
    ("uv", "UV_CACHE_DIR", &[".cache/uv"]),
    ("yarn", "YARN_CACHE_FOLDER", &[".cache/yarn", "Library/Caches/Yarn"]),
];

const CREDENTIAL_FILES: [&str; 16] = [
    ".aws/credentials",
    ".cargo/credentials.toml",
    ".claude/.credentials.json",
    ".codex/auth.json",
    ".config/gcloud/application_default_credentials.json",
    ".config/gh/hosts.yml",
    ".docker/config.json",
    ".gemini/oauth_creds.json",
    ".git-credentials",
    ".kube/config",
    ".netrc",
    ".npmrc",
    ".pypirc",
    ".ssh/id_ecdsa",
    ".ssh/id_ed25519",
    ".ssh/id_rsa",
];

const CREDENTIAL_WORDS: [&str; 10] = [
    "TOKEN",
    "SECRET",
    "PASSWORD",
    "PASSWD",
    "CREDENTIALS",
    "APIKEY",
    "API_KEY",
    "ACCESS_KEY",
    "PRIVATE_KEY",
    "AUTH_SOCK",
];

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Survey {
    pub tools: BTreeMap<String, Tool>,
    pub path: Vec<String>,
    pub uid: u32,
    pub gid: u32,
    pub caches: BTreeMap<String, Cache>,
    /// The names of variables, and of files under `~/`.
    pub credentials: BTreeSet<String>,
    /// The interfaces that routes lead to, loopback apart. `None` where the system does not list them.
    pub routes: Option<BTreeSet<String>>,
    /// By variable, without any login.
    pub proxies: BTreeMap<String, String>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Cache {
    pub path: String,
    pub is_writable: bool,
}

type Variables = BTreeMap<String, String>;

pub(crate) fn print() -> Result<()> {
    let text = |text: std::ffi::OsString| text.to_string_lossy().into_owned();
    let variables: Variables = std::env::vars_os()
        .map(|(name, value)| (text(name), text(value)))
        .filter(|(_, value)| !value.is_empty())
        .collect();
    let (home, path) = (std::env::home_dir().unwrap_or_default(), tools::search_path());
    let survey = Survey {
        // Before any tool has run, since some make their cache as they start.
        caches: caches(&variables, &home),
        tools: tools::survey(&path),
        path: path.iter().map(|folder| folder.display().to_string()).collect(),
        uid: rustix::process::getuid().as_raw(),
        gid: rustix::process::getgid().as_raw(),
        credentials: credentials(&variables, &home),
        routes: routes(),
        proxies: proxies(&variables),
    };
    Ok(std::io::stdout().write_all(&serde_json::to_vec(&survey)?)?)
}

fn caches(variables: &Variables, home: &Path) -> BTreeMap<String, Cache> {
    let find = |(name, variable, places): (&str, &str, &[&str])| {
        let moved = variables.get(variable).or(variables.get(&variable.to_uppercase())).map(PathBuf::from);
        let folder =
            moved.or_else(|| places.iter().map(|place| home.join(place)).find(|place| place.is_dir()))?;
        let nearest = folder.ancestors().find(|above| above.exists())?;
        let is_writable = rustix::fs::access(nearest, rustix::fs::Access::WRITE_OK).is_ok();
        Some((name.to_owned(), Cache { path: folder.display().to_string(), is_writable }))
    };
    CACHES.into_iter().filter_map(find).collect()
}

fn credentials(variables: &Variables, home: &Path) -> BTreeSet<String> {
    let is_credential = |name: &&String| {
        let name = format!("{}_", name.to_uppercase());
        CREDENTIAL_WORDS.iter().any(|word| name.contains(&format!("{word}_")))
    };
    let files =
        CREDENTIAL_FILES.iter().filter(|file| home.join(file).exists()).map(|file| format!("~/{file}"));
    variables.keys().filter(is_credential).cloned().chain(files).collect()
}

fn proxies(variables: &Variables) -> BTreeMap<String, String> {
    let is_proxy = |name: &str| {
        ["HTTPS_PROXY", "HTTP_PROXY", "ALL_PROXY", "NO_PROXY"].contains(&name.to_uppercase().as_str())
    };
    let set = variables.iter().filter(|(name, _)| is_proxy(name));
    set.map(|(name, value)| (name.clone(), without_login(value))).collect()
}

/// The user name goes too, since that is where some proxies take a token.
fn without_login(url: &str) -> String {
    let is_scheme = |scheme: &str| scheme.chars().all(|character| character.is_ascii_alphanumeric());
    let (scheme, rest) = match url.split_once("://") {
        Some((scheme, rest)) if is_scheme(scheme) => (format!("{scheme}://"), rest),
        _ => (String::new(), url),
    };
    let address = rest.rsplit('@').next().unwrap_or_default();
    // Without a scheme it may be NO_PROXY's list, whose networks have a slash.
    let end = address.find(|character| "?#".contains(character) || (character == '/' && !scheme.is_empty()));
    format!("{scheme}{}", &address[..end.unwrap_or(address.len())])
}

#[cfg(test)]
mod tests {
    use super::*;

    fn variables(pairs: &[(&str, &str)]) -> Variables {
        pairs.iter().map(|(name, value)| ((*name).to_owned(), (*value).to_owned())).collect()
    }

    #[test]
    fn a_proxy_is_shown_without_its_login() {
        for (url, shown) in [
            ("http://proxy.example.com:3128", "http://proxy.example.com:3128"),
            ("http://ci:p@ss/w:rd@proxy.example.com:3128/", "http://proxy.example.com:3128"),
            ("socks5://token@proxy.example.com", "socks5://proxy.example.com"),
            ("ci:pass://word@proxy.example.com:3128", "proxy.example.com:3128"),
            ("http://proxy.example.com/?key=hidden", "http://proxy.example.com"),
            ("localhost,10.0.0.0/8", "localhost,10.0.0.0/8"),
        ] {
            assert_eq!(without_login(url), shown);
        }
    }

    #[test]
    fn credentials_are_known_by_whole_words_and_well_known_files() {
        let home = tempfile::tempdir().unwrap();
        std::fs::write(home.path().join(".netrc"), "").unwrap();
        let names = ["GH_TOKEN", "PGPASSWORD", "my_api_key_2", "TOKENIZERS_PARALLELISM", "KEYMAP"];
        let found = credentials(&variables(&names.map(|name| (name, "x"))), home.path());
        assert_eq!(Vec::from_iter(found), ["GH_TOKEN", "PGPASSWORD", "my_api_key_2", "~/.netrc"]);
    }

    #[test]
    fn a_cache_is_where_its_variable_says_even_before_it_exists() {
        let home = tempfile::tempdir().unwrap();
        [".npm", ".cargo"].iter().for_each(|name| std::fs::create_dir(home.path().join(name)).unwrap());
        let moved = home.path().join("else/where").display().to_string();
        let found = caches(&variables(&[("CARGO_HOME", &moved)]), home.path());
        assert_eq!(Vec::from_iter(found.keys()), ["cargo", "npm"]);
        assert_eq!((&found["cargo"].path, found["cargo"].is_writable), (&moved, true));
    }
}
