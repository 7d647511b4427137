//! The URL of a git remote.

use crate::{Error, require};

/// A URL, split as git splits it.
struct Parts<'a> {
    /// `ssh` for the short form, `user@host:path`.
    scheme: &'a str,
    user: Option<&'a str>,
    host: &'a str,
    path: &'a str,
}

fn split(url: &str) -> Option<Parts<'_>> {
    let (scheme, authority, path) = match url.split_once("://") {
        Some((scheme, rest)) => {
            let (authority, path) = rest.split_once('/').unwrap_or((rest, ""));
            (scheme, authority, path)
        }
        None => match url.split_once(':').filter(|(authority, _)| !authority.contains('/'))? {
            // `helper::address` names a program to run.
            (helper, path) if path.starts_with(':') => (helper, "", path),
            (authority, path) => ("ssh", authority, path),
        },
    };
    let (user, host) =
        authority.rsplit_once('@').map_or((None, authority), |(user, host)| (Some(user), host));
    Some(Parts { scheme, user, host, path })
}

/// Whether git would take this for a remote, and not for a path.
pub fn is_remote(text: &str) -> bool {
    split(text).is_some_and(|parts| parts.scheme != "file")
}

/// One spelling for all the URLs of a repository, with no user name or password in it.
pub fn canonical(url: &str) -> Option<String> {
    let Parts { host, path, .. } = split(url).filter(|parts| !parts.host.is_empty())?;
    let path = path.trim_matches('/');
    Some(format!("{}/{}", host.to_lowercase(), path.strip_suffix(".git").unwrap_or(path)))
}

/// Leaves out what could be a password. Over https a user name can be a token, and over ssh it is needed.
pub fn without_login(url: &str) -> String {
    match split(url) {
        Some(Parts { scheme, user: Some(user), .. }) => {
            let name = user.split(':').next().filter(|_| scheme == "ssh");
            url.replacen(&format!("{user}@"), &name.map(|name| format!("{name}@")).unwrap_or_default(), 1)
        }
        _ => url.to_owned(),
    }
}

/// Accepts only what the hub may fetch for a submitter, and returns its canonical spelling.
pub fn check_fetchable(url: &str) -> Result<String, Error> {
    let fetchable = split(url).is_some_and(|parts| {
        ["https", "ssh"].contains(&parts.scheme)
            && !parts.host.starts_with('-')
            && !parts.user.is_some_and(|user| user.starts_with('-'))
    });
    require!(
        url.len() <= 2048 && !url.contains(char::is_control),
        "the URL is too long or holds control characters"
    );
    canonical(url).filter(|_| fetchable).ok_or_else(|| {
        Error::invalid("the hub fetches only https and ssh URLs")
            .hint("clone the repository and give its path instead")
    })
}

/// A submodule's URL, which may be relative to its superproject's. `None` if it would climb out of that host.
pub fn of_submodule(superproject: &str, declared: &str) -> Option<String> {
    if !declared.starts_with("./") && !declared.starts_with("../") {
        return Some(declared.to_owned());
    }
    let path = split(superproject)?.path;
    let host = &superproject[..superproject.len() - path.len()];
    let mut parts: Vec<_> = path.trim_end_matches('/').split('/').collect();
    for part in declared.split('/') {
        match part {
            "." | "" => {}
            ".." => parts.truncate(parts.len().checked_sub(1)?),
            _ => parts.push(part),
        }
    }
    (!path.is_empty()).then(|| format!("{host}{}", parts.join("/")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spellings_of_one_repository_agree_and_hold_no_password() {
        for url in [
            "https://example.com/team/app",
            "https://bot:hunter2@Example.com/team/app.git/",
            "git@example.com:team/app.git",
            "ssh://git@example.com/team/app.git",
        ] {
            assert_eq!(check_fetchable(url).unwrap(), "example.com/team/app");
        }
    }

    #[test]
    fn a_relative_url_stays_on_its_superprojects_host() {
        for (superproject, declared, expected) in [
            ("https://example.com/team/app.git/", "../lib.git", Some("https://example.com/team/lib.git")),
            ("git@example.com:team/app", "../../other/lib", Some("git@example.com:other/lib")),
            ("ssh://example.com/app", "./lib", Some("ssh://example.com/app/lib")),
            ("https://example.com/app", "git@example.org:lib", Some("git@example.org:lib")),
            ("https://bot:hunter2@example.com/app", "../../example.org/lib", None),
            ("https://bot:hunter2@example.com", "../.example.org/lib", None),
        ] {
            assert_eq!(of_submodule(superproject, declared).as_deref(), expected);
        }
    }

    #[test]
    fn a_login_is_taken_out_and_an_ssh_user_stays() {
        for (url, expected) in [
            ("https://bot:hunter2@example.com/a@b", "https://example.com/a@b"),
            ("https://token@example.com/a", "https://example.com/a"),
            ("ssh://git:hunter2@example.com/a", "ssh://git@example.com/a"),
            ("git@example.com:a", "git@example.com:a"),
        ] {
            assert_eq!(without_login(url), expected);
        }
    }

    #[test]
    fn only_https_and_ssh_are_fetched() {
        for url in [
            "/srv/app",
            "./a:b",
            "file:///srv/app",
            "http://example.com/a",
            "git://example.com/a",
            "ext::true",
            "ssh::x",
            "ssh://-oProxyCommand=true/a",
            "-oProxyCommand=true@example.com:a",
        ] {
            assert!(check_fetchable(url).is_err(), "{url}");
        }
    }
}
