//! What must hold of the proxy for any bytes that a job sends. The property test and the fuzzer both use it.
#![allow(clippy::unwrap_used, clippy::panic, reason = "this is how a test fails")]

use super::connection_log::ConnectionLog;
use super::{Config, Proxy, forward, server};
use crate::network::ProxyStateFiles;
use crate::network::trust::Authority;
use hyper::Request;
use muster_common::base::ids::JobId;
use muster_common::network::{Destination, Host};
use std::sync::{Arc, OnceLock};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

#[cfg_attr(not(fuzzing), allow(unreachable_pub))]
pub fn proxy_request(bytes: &[u8]) {
    with_no_rules_everything_is_refused(bytes);
    a_request_goes_only_to_the_host_of_its_connection(bytes);
}

fn with_no_rules_everything_is_refused(bytes: &[u8]) {
    static PROXY: OnceLock<Arc<Proxy>> = OnceLock::new();
    let proxy = PROXY.get_or_init(|| {
        let job = JobId::for_request(&"dev".parse().unwrap(), "key");
        let config = Config {
            authority: Authority::generate(&job).unwrap(),
            job,
            rules: Vec::new(),
            ceiling: None,
            upstream_proxy: None,
            secrets: Vec::new(),
            values: Vec::new(),
            bundle: Default::default(),
            state_files: ProxyStateFiles::in_folder("/nonexistent".as_ref()),
            metering: None,
            asking: None,
            downloads: None,
            services: Vec::new(),
        };
        let connection_log =
            ConnectionLog::open(&config, std::fs::File::create("/dev/null").unwrap().into()).unwrap();
        Arc::new(Proxy {
            config,
            connection_log,
            deadlines: Default::default(),
            names: Default::default(),
            usage_meter: None,
            upstream_tls: OnceLock::new(),
        })
    });
    // Without I/O, so that an attempt to dial would panic.
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    let (job_end, proxy_end) = tokio::io::duplex(1 << 16);
    let ((mut reader, mut writer), mut answers) = (tokio::io::split(job_end), Vec::new());
    let send = async {
        let _ = writer.write_all(bytes).await;
        // A proxy that finds the stream closed gives no answer.
        for _ in 0..4 {
            tokio::task::yield_now().await;
        }
        let _ = writer.shutdown().await;
    };
    let _ = runtime.block_on(async {
        tokio::join!(server::serve(proxy.clone(), proxy_end), send, reader.read_to_end(&mut answers))
    });
    for line in answers.split(|byte| *byte == b'\n').filter(|line| line.starts_with(b"HTTP/")) {
        assert!(matches!(line.get(9), Some(b'4' | b'1')), "{}", String::from_utf8_lossy(&answers));
    }
    assert!(!answers.contains(&0x1b), "a job's text reached a terminal as it was");
    #[cfg(test)]
    tests::ANSWERS
        .fetch_add(usize::from(answers.starts_with(b"HTTP/1.1 403")), std::sync::atomic::Ordering::Relaxed);
}

fn a_request_goes_only_to_the_host_of_its_connection(bytes: &[u8]) {
    let mut lines = bytes.split(|byte| *byte == b'\n').map(<[u8]>::trim_ascii);
    let mut first = lines.next().unwrap_or_default().split(|byte| *byte == b' ');
    let request =
        Request::builder().method(first.next().unwrap_or_default()).uri(first.next().unwrap_or_default());
    let hosts = lines.filter_map(|line| line.strip_prefix(b"Host: "));
    let Ok(request) = hosts.fold(request, |request, host| request.header("host", host)).body(()) else {
        return;
    };
    let destination = Destination { host: Host::parse("example.com").unwrap(), port: 443 };
    if let Ok(url) = forward::whole_url(&request, &destination, true) {
        let authority = url.authority().unwrap().as_str().to_lowercase();
        let (host, port) = authority.split_once(':').unwrap_or((&authority, "443"));
        assert_eq!((host.trim_end_matches('.'), port.parse()), ("example.com", Ok(443)), "{url}");
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::TestRunner;
    use std::sync::atomic::{AtomicUsize, Ordering};

    pub(super) static ANSWERS: AtomicUsize = AtomicUsize::new(0);

    #[test]
    fn any_request_is_refused_or_stays_with_its_host() {
        let host = r"(example\.com|EXAMPLE\.com\.|other\.example|\[::1\]|0x7f\.1|u@example\.com|[ -~]{0,6})(:443|:80|:|:99999)?";
        let request = format!(
            r"(GET|CONNECT|POST|[A-Z]{{0,3}}) (http://|https://)?({host})?(/[ -~\x1b]{{0,8}})? HTTP/1\.1\r\n(Host: {host}\r\n){{0,2}}\r\n"
        );
        let requests =
            prop_oneof![9 => proptest::string::bytes_regex(&request).unwrap(), 1 => any::<Vec<u8>>()];
        let exercise = |bytes: Vec<u8>| {
            super::proxy_request(&bytes);
            Ok(())
        };
        TestRunner::deterministic().run(&requests, exercise).unwrap();
        assert!(ANSWERS.load(Ordering::Relaxed) > 0, "no request got as far as a denial");
    }
}
