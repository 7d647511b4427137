//! What a test may need of the machine that it runs on.

use std::io::Write;
use std::process::Command;
use std::sync::OnceLock;

pub(crate) fn skip(why: &str) {
    assert!(std::env::var("CI").as_deref() != Ok("true"), "this test may not be skipped in CI: {why}");
    // Written directly, since the test runner hides what a passing test prints.
    let name = std::thread::current().name().unwrap_or_default().to_owned();
    let _ = writeln!(std::io::stderr(), "SKIPPED {name}: {why}");
}

/// The program's standard output, or why it failed.
pub(crate) fn output_of(program: &str, arguments: &[&str]) -> Result<String, String> {
    let output =
        Command::new(program).args(arguments).output().map_err(|error| format!("{program}: {error}"))?;
    match output.status.success() {
        true => Ok(String::from_utf8_lossy(&output.stdout).trim().to_owned()),
        false => Err(format!("{program}: {}", String::from_utf8_lossy(&output.stderr).trim())),
    }
}

/// The name of the image with tools, which this builds if need be.
pub(crate) fn image() -> Result<&'static str, String> {
    static IMAGE: OnceLock<Result<String, String>> = OnceLock::new();
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/image");
    landlock()?;
    IMAGE
        .get_or_init(|| output_of("flock", &[script, "bash", script]))
        .as_deref()
        .map_err(|why| format!("no Docker image: {why}"))
}

fn landlock() -> Result<(), String> {
    // SAFETY: with flag 1 the call only returns the ABI's version.
    let abi =
        unsafe { libc::syscall(libc::SYS_landlock_create_ruleset, std::ptr::null::<u8>(), 0usize, 1u32) };
    if abi >= 2 { Ok(()) } else { Err("this kernel has no Landlock of ABI 2".to_owned()) }
}

pub(crate) fn host_sandbox() -> Result<(), String> {
    static TRIED: OnceLock<Result<String, String>> = OnceLock::new();
    landlock()?;
    let flags = ["--user", "--map-root-user", "--mount", "--net", "--pid", "--fork", "--mount-proc", "true"];
    let tried = TRIED.get_or_init(|| output_of("unshare", &flags));
    tried.as_ref().map(drop).map_err(|why| format!("no user namespaces: {why}"))
}

pub(crate) fn root() -> Result<(), String> {
    if rustix::process::geteuid().is_root() {
        Ok(())
    } else {
        Err("the tests are not running as root".to_owned())
    }
}

/// The user to switch to in order not to be root, if a switch is needed.
pub(crate) fn ordinary_user() -> Option<u32> {
    root().ok().map(|()| 60_900)
}

/// A program that a host sandbox can see.
pub(crate) fn system_program(name: &str) -> Result<String, String> {
    let path = format!("/usr/bin/{name}");
    if std::path::Path::new(&path).exists() { Ok(path) } else { Err(format!("{path} is not installed")) }
}

/// A program that `tests/run` puts in `target`.
pub(crate) fn fetched(path: &str) -> Result<String, String> {
    let program = format!("{}/target/{path}", env!("CARGO_MANIFEST_DIR"));
    let is_there = std::path::Path::new(&program).exists();
    is_there.then_some(program).ok_or(format!("no target/{path}; tests/run installs it"))
}

fn python_with(folder: &str, modules: &str) -> Result<String, String> {
    let python = fetched(&format!("{folder}/bin/python"))?;
    output_of(&python, &["-c", &format!("import {modules}")]).map(|_| python)
}

pub(crate) fn python_with_dsse() -> Result<String, String> {
    python_with("dsse", "cryptography, securesystemslib.dsse")
}

pub(crate) fn python_with_openapi() -> Result<String, String> {
    python_with("openapi", "openapi_spec_validator")
}

/// It has the reference library for webhooks' signatures.
pub(crate) fn python_with_webhooks() -> Result<String, String> {
    python_with("webhooks", "standardwebhooks")
}

/// The library that sets a process's clock wrong.
pub(crate) fn faketime() -> Result<String, String> {
    let library = format!("/usr/lib/{}-linux-gnu/faketime/libfaketimeMT.so.1", std::env::consts::ARCH);
    Some(library)
        .filter(|library| std::path::Path::new(library).exists())
        .ok_or("libfaketime is not installed".to_owned())
}

/// Whether the slow suites were asked for, with `tests/run --full`.
pub(crate) fn is_full_run() -> bool {
    std::env::var_os("FULL_TESTS").is_some()
}

/// The folder of PostgreSQL's server programs.
pub(crate) fn postgres_programs() -> Result<String, String> {
    let versions =
        crate::lab::entries("/usr/lib/postgresql".as_ref()).into_iter().map(|version| version.join("bin"));
    let newest = versions.filter(|folder| folder.join("initdb").exists()).max();
    newest.map(|folder| folder.display().to_string()).ok_or("PostgreSQL is not installed".to_owned())
}

pub(crate) fn python_with_asyncssh() -> Result<String, String> {
    python_with("ssh", "asyncssh")
}

/// An image with what a developer's Debian machine has.
pub(crate) fn debian_image() -> Result<&'static str, String> {
    static IMAGE: OnceLock<Result<String, String>> = OnceLock::new();
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/debian-image");
    image()?;
    let made = IMAGE.get_or_init(|| output_of("flock", &[script, "bash", script]));
    made.as_deref().map_err(|why| format!("no Debian image: {why}"))
}

/// Makes names below `example.com` lead to 127.0.0.1, for the programs that this thread starts from now on.
pub(crate) fn resolve_to_loopback(lab: &super::Lab, names: &[&str]) -> Result<(), String> {
    root()?;
    let hosts: String = names.iter().map(|name| format!("127.0.0.1 {name}.example.com\n")).collect();
    std::fs::write(lab.path("hosts"), format!("127.0.0.1 localhost\n{hosts}")).unwrap();
    own_mount_namespace();
    let mount = r#"mount --make-rslave / && mount --bind "$0" /etc/hosts"#;
    output_of("sh", &["-c", mount, lab.path("hosts").to_str().unwrap()]).map(drop)
}

/// An agent's own sandbox goes through every mount, and fails if one goes away meanwhile, as those of other tests do.
/// The programs that this thread starts from now on see none of them. Only root can arrange that.
pub(crate) fn leave_other_tests_mounts() {
    if root().is_ok() {
        own_mount_namespace();
        let unmount = "mount --make-rprivate /; findmnt --raw --noheadings --output TARGET |
            grep -E '^/(tmp/muster-|var/lib/docker|run/(containerd|docker|netns)/)' | xargs -r umount --lazy || true";
        output_of("sh", &["-ec", unmount]).unwrap();
    }
}

fn own_mount_namespace() {
    // SAFETY: the call takes no pointer. A namespace is a thread's own, and each test has a thread.
    assert_eq!(unsafe { libc::unshare(libc::CLONE_NEWNS) }, 0);
}
