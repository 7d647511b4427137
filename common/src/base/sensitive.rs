//! Recognises credentials that nobody has declared: by a file's name, by a variable's name, or by their own shape.

use aho_corasick::{AhoCorasick, MatchKind};
use std::io::{self, Read};
use std::sync::LazyLock;

/// No match is longer, so a search takes linear time and can go through a file in pieces.
const MAX_MATCH: usize = 1024;
/// Masking a shorter value would hide ordinary words and numbers.
const MIN_VARIABLE_LENGTH: usize = 6;
const PRIVATE_KEY: &str = "a private key";

/// What follows a prefix in a real credential.
#[derive(Clone, Copy)]
enum Body {
    /// At least this many letters and digits.
    Alphanumeric(usize),
    /// At least this many letters, digits, `-` and `_`.
    UrlSafe(usize),
    /// Exactly this many capitals and digits.
    Capitals(usize),
    /// The rest of a PEM block that holds a private key.
    Pem,
}

const SHAPES: &[(&str, &[&str], Body)] = &[
    (PRIVATE_KEY, &["-----BEGIN "], Body::Pem),
    (PRIVATE_KEY, &["AGE-SECRET-KEY-1"], Body::Capitals(58)),
    (PRIVATE_KEY, &["Private-MAC: "], Body::Alphanumeric(40)),
    ("a GitHub token", &["ghp_", "gho_", "ghu_", "ghs_", "ghr_"], Body::Alphanumeric(30)),
    ("a GitHub token", &["github_pat_"], Body::UrlSafe(50)),
    ("a GitLab token", &["glpat-", "gldt-", "glrt-", "glptt-"], Body::UrlSafe(20)),
    ("an Anthropic key", &["sk-ant-"], Body::UrlSafe(32)),
    ("an OpenAI key", &["sk-proj-", "sk-svcacct-", "sk-admin-"], Body::UrlSafe(32)),
    ("an API key", &["sk-", "sk-or-v1-", "xai-", "gsk_"], Body::Alphanumeric(32)),
    ("an AWS access key", &["AKIA", "ASIA"], Body::Capitals(16)),
    ("a Google key", &["AIza"], Body::UrlSafe(35)),
    ("a Google key", &["GOCSPX-", "ya29."], Body::UrlSafe(28)),
    ("a Slack token", &["xoxb-", "xoxp-", "xoxa-", "xapp-"], Body::UrlSafe(24)),
    ("a Stripe key", &["sk_live_", "rk_live_"], Body::Alphanumeric(24)),
    ("an npm token", &["npm_"], Body::Alphanumeric(36)),
    ("a PyPI token", &["pypi-AgE"], Body::UrlSafe(50)),
    ("a Hugging Face token", &["hf_"], Body::Alphanumeric(34)),
    ("a Docker token", &["dckr_pat_"], Body::UrlSafe(27)),
    ("a DigitalOcean token", &["dop_v1_", "doo_v1_"], Body::Alphanumeric(64)),
    ("a Vault token", &["hvs."], Body::UrlSafe(90)),
    ("a Muster token", &["muster1_", "muster_api_"], Body::UrlSafe(40)),
];

/// Finds the prefixes. Beside it is the kind and the body for each of its patterns.
type Prefixes = (AhoCorasick, Vec<(&'static str, Body)>);

#[expect(clippy::expect_used, reason = "the patterns are constants")]
static PREFIXES: LazyLock<Prefixes> = LazyLock::new(|| {
    let (prefixes, shapes): (Vec<&str>, Vec<_>) = SHAPES
        .iter()
        .flat_map(|(kind, prefixes, body)| prefixes.iter().map(|prefix| (*prefix, (*kind, *body))))
        .unzip();
    let finder = AhoCorasick::builder().match_kind(MatchKind::LeftmostLongest).build(prefixes);
    (finder.expect("a few short patterns"), shapes)
});

/// A private key or a token in some bytes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Found<'a> {
    /// For a message, as in "a GitHub token".
    pub kind: &'static str,
    /// The credential, or the start of a long one. It tells a new one from one that a file had before. Never show it.
    pub text: &'a [u8],
}

/// The private keys and the tokens of well-known kinds, without the stand-ins that manuals use.
pub fn find(bytes: &[u8]) -> impl Iterator<Item = Found<'_>> {
    let (finder, shapes) = &*PREFIXES;
    finder.find_iter(bytes).filter_map(move |prefix| {
        let (kind, body) = shapes[prefix.pattern().as_usize()];
        let rest = &bytes[prefix.end()..bytes.len().min(prefix.start() + MAX_MATCH)];
        if !matches!(body, Body::Pem) && !starts_a_word(&bytes[..prefix.start()]) {
            return None;
        }
        let length = body.length_in(rest)?;
        Some(Found { kind, text: &bytes[prefix.start()..prefix.end() + length] })
    })
}

/// The kind of the first credential in a file of any size.
pub fn find_in_file(mut file: impl Read) -> io::Result<Option<&'static str>> {
    let mut window = Vec::new();
    while file.by_ref().take(1 << 20).read_to_end(&mut window)? > 0 {
        // This also reads a file that starts with the byte order mark of UTF-16.
        let (text, _, _) = encoding_rs::WINDOWS_1252.decode(&window);
        if let Some(found) = find(text.as_bytes()).next() {
            return Ok(Some(found.kind));
        }
        window.drain(..window.len().saturating_sub(MAX_MATCH));
    }
    Ok(None)
}

fn starts_a_word(before: &[u8]) -> bool {
    match before {
        [.., b'\\', b'n' | b'r' | b't'] | [.., b'%', _, _] | [] => true,
        // After a plus sign it is more likely to be a part of some base64.
        [.., last] => !last.is_ascii_alphanumeric() && *last != b'+',
    }
}

impl Body {
    fn length_in(self, rest: &[u8]) -> Option<usize> {
        let run = |fits: fn(&u8) -> bool| rest.iter().take_while(|byte| fits(byte)).count();
        let (length, is_right) = match self {
            Self::Pem => return private_key_length(rest),
            Self::Alphanumeric(min) => {
                let length = run(u8::is_ascii_alphanumeric);
                (length, length >= min)
            }
            Self::UrlSafe(min) => {
                let length = run(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(byte));
                (length, length >= min)
            }
            Self::Capitals(exact) => {
                let length = run(u8::is_ascii_alphanumeric);
                (length, length == exact && !rest[..length].iter().any(u8::is_ascii_lowercase))
            }
        };
        (is_right && !is_stand_in(&rest[..length])).then_some(length)
    }
}

fn is_stand_in(body: &[u8]) -> bool {
    let body = String::from_utf8_lossy(body).to_ascii_lowercase();
    ["xxxxxxxx", "example", "your_", "your-", "placeholder"].iter().any(|word| body.contains(word))
}

/// Code that only names the first line of a block has no base64 after it.
fn private_key_length(rest: &[u8]) -> Option<usize> {
    let text = rest.utf8_chunks().next()?.valid();
    let (label, after) = text.split_once("-----")?;
    if label.len() > 40 || !label.contains("PRIVATE KEY") {
        return None;
    }
    let is_base64 = |character: char| character.is_ascii_alphanumeric() || "+/=".contains(character);
    let (body, has_end) = after.split_once("-----").map_or((after, false), |(body, _)| (body, true));
    let has_long_line = body.split(|character| !is_base64(character)).any(|run| run.len() >= 48);
    let is_short_block = has_end && !body.trim().is_empty() && body.trim().chars().all(is_base64);
    let is_key = (has_long_line || is_short_block) && !is_stand_in(body.as_bytes());
    is_key.then_some(label.len() + "-----".len() + body.len())
}

/// Whether people usually keep credentials in a file at this path, whose parts are separated by `/`.
pub fn is_credential_path(path: &str) -> bool {
    const FOLDERS: &[&str] = &[".ssh", ".gnupg", ".aws", ".kube", ".secrets"];
    const NAMES: &[&str] = &[
        ".envrc",
        ".dev.vars",
        ".netrc",
        "_netrc",
        ".npmrc",
        ".pypirc",
        ".pgpass",
        ".my.cnf",
        ".s3cfg",
        ".htpasswd",
        ".dockercfg",
        ".git-credentials",
        ".vault-token",
        "auth.json",
        "kubeconfig",
    ];
    const ENDINGS: &[&str] = &[
        "env", "key", "p8", "p12", "pfx", "ppk", "jks", "keystore", "keytab", "kdbx", "tfstate", "tfvars",
        "token", "secret", "secrets",
    ];
    const STEMS: &[&str] = &["credentials", "secret", "secrets", "token", "password", "passwords", "api_key"];
    const DATA_ENDINGS: &[&str] = &["", "json", "yaml", "yml", "toml", "ini", "txt", "csv", "properties"];
    const HARMLESS: &[&str] = &["example", "sample", "template", "dist", "pub"];

    let path = path.to_ascii_lowercase();
    let (folders, name) = path.rsplit_once('/').unwrap_or(("", &path));
    let name = name.trim_end_matches('~');
    let name =
        [".bak", ".backup", ".old", ".orig"].iter().find_map(|copy| name.strip_suffix(copy)).unwrap_or(name);
    if name.split(['.', '-', '_']).skip(1).any(|part| HARMLESS.contains(&part)) {
        return false;
    }
    let (stem, ending) = name.rsplit_once('.').unwrap_or((name, ""));
    let is_data = DATA_ENDINGS.contains(&ending);
    folders.split('/').any(|folder| FOLDERS.contains(&folder))
        || path.ends_with(".docker/config.json")
        || NAMES.contains(&name)
        || ENDINGS.contains(&ending)
        || [".env.", ".env-", ".env_"].iter().any(|start| name.starts_with(start))
        || (["id_rsa", "id_dsa", "id_ecdsa", "id_ed25519"].iter().any(|start| name.starts_with(start))
            && is_data)
        || (is_data && (STEMS.contains(&stem.trim_start_matches('.')) || stem.starts_with("client_secret")))
}

/// Whether a variable of this name usually holds a credential, and not a setting about one.
pub fn is_credential_name(name: &str) -> bool {
    const ENDINGS: &[&str] =
        &["TOKEN", "SECRET", "PASSWORD", "PASSWD", "PASSPHRASE", "APIKEY", "CREDENTIAL", "CREDENTIALS"];
    const WORDS: &[&str] = &["KEY", "PASS", "PWD", "PAT", "AUTH", "AUTHORIZATION", "COOKIE"];
    const OTHER_KEYS: &[&str] =
        &["PUBLIC", "PUBLISHABLE", "CACHE", "SORT", "PRIMARY", "PARTITION", "IDEMPOTENCY"];
    const SETTINGS: &[&str] = &[
        "FILE",
        "PATH",
        "DIR",
        "SOCK",
        "URL",
        "URI",
        "ENDPOINT",
        "HOST",
        "DOMAIN",
        "NAME",
        "USER",
        "USERNAME",
        "ID",
        "TYPE",
        "MODE",
        "METHOD",
        "PROVIDER",
        "BACKEND",
        "STORE",
        "HELPER",
        "HEADER",
        "PREFIX",
        "FORMAT",
        "ALGORITHM",
        "LENGTH",
        "SIZE",
        "LIMIT",
        "BUDGET",
        "COUNT",
        "RATE",
        "TTL",
        "TIMEOUT",
        "EXPIRY",
        "ENABLED",
    ];

    let name = name.to_ascii_uppercase();
    let words: Vec<&str> = name.split(|character: char| !character.is_ascii_alphabetic()).collect();
    let is_credential =
        |word: &&str| WORDS.contains(word) || ENDINGS.iter().any(|ending| word.ends_with(ending));
    name != "PWD"
        && words.iter().any(is_credential)
        && !(words.contains(&"KEY") && words.iter().any(|word| OTHER_KEYS.contains(word)))
        && !words.last().is_some_and(|last| SETTINGS.contains(last))
}

/// Whether its name or the shape of its value says that a variable holds a credential.
pub fn is_credential_variable(name: &str, value: &str) -> bool {
    let value = value.trim();
    let is_web_token = value.starts_with("eyJ") && value.split('.').count() == 3;
    find(value.as_bytes()).next().is_some()
        || is_web_token
        || value.strip_prefix("Bearer ").is_some_and(is_worth_hiding)
        || password_in_url(value).is_some()
        || (is_credential_name(name) && is_worth_hiding(value))
}

/// The password in `scheme://user:password@host`, unless it is one that everybody knows.
pub fn password_in_url(url: &str) -> Option<&str> {
    let authority = url.split_once("://")?.1.split(['/', '?', '#']).next()?;
    let (_, password) = authority.rsplit_once('@')?.0.split_once(':')?;
    is_worth_hiding(password).then_some(password)
}

/// Test databases and local model servers are given such words, which ordinary code and logs are full of.
fn is_worth_hiding(value: &str) -> bool {
    const COMMON: &[&str] = &[
        "password",
        "secret",
        "postgres",
        "changeme",
        "example",
        "testing",
        "development",
        "default",
        "enabled",
        "disabled",
        "required",
        "unused",
        "ollama",
        "placeholder",
    ];
    value.len() >= MIN_VARIABLE_LENGTH && !COMMON.iter().any(|word| value.eq_ignore_ascii_case(word))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Built here, so that no scanner takes this file for a leak.
    fn token(prefix: &str, length: usize) -> String {
        prefix.chars().chain("A1B2C3D4E5".chars().cycle().take(length)).collect()
    }

    fn pem(label: &str, line_break: &str) -> String {
        [format!("-----BEGIN {label}-----"), token("", 64), format!("-----END {label}-----")].join(line_break)
    }

    fn kinds(text: &str) -> Vec<&'static str> {
        find(text.as_bytes()).map(|found| found.kind).collect()
    }

    #[test]
    fn keys_and_tokens_are_found_wherever_they_stand() {
        for (text, kind) in [
            (token("ghp_", 36), "a GitHub token"),
            (format!("url = https://x:{}@example.com", token("github_pat_", 82)), "a GitHub token"),
            (format!("\"a\\n{}\"", token("sk-ant-api03-", 90)), "an Anthropic key"),
            (format!("id={};", token("AKIA", 16)), "an AWS access key"),
            (pem("OPENSSH PRIVATE KEY", "\r\n"), PRIVATE_KEY),
            (format!("{{\"private_key\": \"{}\"}}", pem("PRIVATE KEY", "\\n")), PRIVATE_KEY),
            (pem("PGP PRIVATE KEY BLOCK", "\n\n"), PRIVATE_KEY),
        ] {
            assert_eq!(kinds(&text), [kind], "{text}");
        }
    }

    #[test]
    fn what_only_resembles_a_credential_is_passed_over() {
        for text in [
            format!("ghp_{}", "x".repeat(36)),
            token("ghp_", 8),
            token("task-", 40),
            token("AKIA", 17),
            format!("AKIA{}", "IOSFODNN7EXAMPLE"),
            pem("CERTIFICATE", "\n"),
            pem("PUBLIC KEY", "\n"),
            "if line == \"-----BEGIN PRIVATE KEY-----\" { read_until(\"-----END PRIVATE KEY-----\") }"
                .to_owned(),
            "-----BEGIN PRIVATE KEY-----\n...\n-----END PRIVATE KEY-----".to_owned(),
        ] {
            assert_eq!(kinds(&text), [""; 0], "{text}");
        }
    }

    #[test]
    fn a_file_is_searched_across_its_pieces_and_in_utf_16() {
        let across = format!("{}{}", " ".repeat((1 << 20) - 10), token("ghp_", 36));
        let wide =
            format!("\u{feff}{}", token("ghp_", 36)).encode_utf16().flat_map(u16::to_le_bytes).collect();
        for bytes in [across.into_bytes(), wide] {
            assert_eq!(find_in_file(&bytes[..]).unwrap(), Some("a GitHub token"));
        }
        assert_eq!(find_in_file(&b"\xff\0plain"[..]).unwrap(), None);
    }

    #[test]
    fn paths_are_told_apart() {
        let credentials = ".env api/.ENV.local prod.env .env.bak id_ed25519 keys/id_rsa_work tls.key .aws/config \
                           credentials.json config/secrets.yml terraform.tfstate.backup .npmrc";
        for path in credentials.split(' ') {
            assert!(is_credential_path(path), "{path}");
        }
        for path in
            ".env.example id_rsa.pub src/secrets.rs env.py env docs/token.md ca.pem id_rsa_test.go".split(' ')
        {
            assert!(!is_credential_path(path), "{path}");
        }
    }

    #[test]
    fn variables_are_told_apart() {
        for name in ["GH_TOKEN", "PGPASSWORD", "aws_secret_access_key", "OPENAI_API_KEY", "DB_PASS", "TOKEN2"]
        {
            assert!(is_credential_variable(name, "hunter2"), "{name}");
        }
        for value in
            [&token("ghp_", 36), "postgres://app:s3cr3t-pw@db/app", "Bearer abcdef123", "eyJa.eyJb.c"]
        {
            assert!(is_credential_variable("X", value), "{value}");
        }
        for (name, value) in [
            ("MAX_TOKENS", "1000000"),
            ("TOKEN_FILE", "/run/token"),
            ("CACHE_KEY", "linux-v2"),
            ("GIT_AUTHOR_NAME", "Somebody"),
            ("USE_AUTH", "true"),
            ("POSTGRES_PASSWORD", "postgres"),
            ("DATABASE_URL", "postgres://postgres:postgres@localhost/test"),
        ] {
            assert!(!is_credential_variable(name, value), "{name}");
        }
    }
}
