//! Headless Chromium, driven through chromedriver. It can look up no name, so it reaches only loopback addresses.
//! The console's benchmark uses it too.

use super::fetch::fetch;
use serde_json::{Value, json};
use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

const FLAGS: [&str; 15] = [
    "--headless=new",
    // Its own sandbox does not start as root.
    "--no-sandbox",
    "--disable-gpu",
    "--disable-dev-shm-usage",
    "--window-size=1280,900",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost",
    "--no-proxy-server",
    "--no-first-run",
    "--no-pings",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-domain-reliability",
    "--disable-sync",
    "--disable-breakpad",
    "--disable-features=DnsOverHttps,OptimizationHints,MediaRouter,AutofillServerCommunication,NetworkTimeServiceQuerying",
];

pub(crate) struct Chromium {
    driver: Child,
    /// The session's URL.
    session: String,
    _home: tempfile::TempDir,
}

/// `None` if the port that it took for IPv6 was not free for IPv4.
fn start_driver(home: &std::path::Path) -> Result<Option<(Child, u16)>, String> {
    let mut command = Command::new("chromedriver");
    command.arg("--port=0").env_clear().envs(std::env::var("PATH").map(|path| ("PATH", path)));
    command
        .env("HOME", home)
        .env("TMPDIR", home)
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .process_group(0);
    let mut driver =
        command.spawn().map_err(|error| format!("no chromedriver; tests/run installs it: {error}"))?;
    let mut lines = BufReader::new(driver.stdout.take().unwrap()).lines().map_while(Result::ok);
    let port =
        lines.find_map(|line| line.split_once("successfully on port ")?.1.trim_end_matches('.').parse().ok());
    std::thread::spawn(move || lines.count());
    if port.is_none() {
        driver.wait().unwrap();
    }
    Ok(port.map(|port| (driver, port)))
}

impl Chromium {
    pub(crate) fn start() -> Result<Self, String> {
        let home = tempfile::tempdir_in("/tmp").unwrap();
        let started = (0..5).find_map(|_| start_driver(home.path()).transpose());
        let (driver, port) = started.ok_or("chromedriver does not start")??;
        let mut browser = Self { driver, session: format!("http://127.0.0.1:{port}/session"), _home: home };
        let wanted = json!({
            "goog:chromeOptions": {"args": FLAGS},
            "goog:loggingPrefs": {"browser": "SEVERE"},
            "timeouts": {"script": 280_000},
        });
        let made = browser.call("", json!({"capabilities": {"alwaysMatch": wanted}}))?;
        browser.session += &format!("/{}", made["sessionId"].as_str().unwrap());
        Ok(browser)
    }

    /// One WebDriver command.
    pub(crate) fn call(&self, path: &str, body: Value) -> Result<Value, String> {
        let answer = fetch("POST", &format!("{}{path}", self.session), &[], &body.to_string());
        let answer = answer.map_err(|error| error.to_string())?;
        let value =
            serde_json::from_str::<Value>(&answer.body).map_err(|error| error.to_string())?["value"].take();
        if answer.status == 200 { Ok(value) } else { Err(value["message"].to_string()) }
    }

    #[track_caller]
    pub(crate) fn open(&self, url: &str) {
        self.call("/url", json!({"url": url})).unwrap();
    }

    /// The body of a function, which may return a promise.
    pub(crate) fn run(&self, script: &str, arguments: Value) -> Result<Value, String> {
        self.call("/execute/sync", json!({"script": script, "args": arguments}))
    }
}

impl Drop for Chromium {
    fn drop(&mut self) {
        let _ = fetch("DELETE", &self.session, &[], "");
        let group = rustix::process::Pid::from_child(&self.driver);
        let _ = rustix::process::kill_process_group(group, rustix::process::Signal::KILL);
        let _ = self.driver.wait();
    }
}
