//! A fleet, and servers on loopback for its jobs to reach.

use crate::fakes::http::{self, Request, Stream, Tls};
use crate::lab::{Kind, Lab, Machine, Repo};
use hyper::body::{Bytes, Frame, Incoming};
use hyper_util::rt::{TokioExecutor, TokioIo};
use std::sync::{Arc, Mutex};

pub(crate) struct Web {
    pub hub: Machine,
    pub node: Machine,
    pub repo: Repo,
    /// The node trusts its authority.
    pub tls: Tls,
    pub lab: Lab,
}

/// It remembers what it was asked.
pub(crate) struct Server {
    /// With the port.
    pub host: String,
    pub port: u16,
    requests: Arc<Mutex<Vec<Request>>>,
}

impl Server {
    pub(crate) fn start(
        address: &str,
        tls: Option<&Tls>,
        handle: impl Fn(Request, &mut dyn Stream) + Send + Sync + 'static,
    ) -> Self {
        let requests = Arc::<Mutex<Vec<Request>>>::default();
        let seen = requests.clone();
        let port = http::serve_at(address, tls, move |request, out| {
            seen.lock().unwrap().push(request.clone());
            handle(request, out)
        });
        Self { host: format!("{address}:{port}"), port, requests }
    }

    /// Answers every request with its method and path.
    pub(crate) fn plain(address: &str, tls: Option<&Tls>) -> Self {
        Self::start(address, tls, |request, out| {
            http::respond(out, "200 OK", &[], format!("{} {}\n", request.method, request.target).as_bytes())
        })
    }

    pub(crate) fn requests(&self) -> Vec<Request> {
        self.requests.lock().unwrap().clone()
    }

    pub(crate) fn headers(&self, name: &str) -> Vec<String> {
        self.requests().iter().filter_map(|request| request.header(name).map(str::to_owned)).collect()
    }
}

impl Web {
    pub(crate) fn new(kind: Kind) -> Self {
        Self::with_settings(kind, "")
    }

    pub(crate) fn with_settings(kind: Kind, settings: &str) -> Self {
        Self::in_lab(Lab::new(), kind, settings)
    }

    /// Its node resolves `NAME.example.com` to its own loopback, for each of these names.
    pub(crate) fn with_names(kind: Kind, names: &[&str]) -> Result<Self, String> {
        let lab = Lab::new();
        crate::lab::components::resolve_to_loopback(&lab, names)?;
        Ok(Self::in_lab(lab, kind, ""))
    }

    fn in_lab(lab: Lab, kind: Kind, settings: &str) -> Self {
        let tls = Tls::new();
        std::fs::write(lab.path("authority.pem"), &tls.authority_pem).unwrap();
        let hub = lab.hub();
        let node = lab.joined(&hub, "worker");
        node.configure(&format!("extra_ca = [{:?}]\n{settings}", lab.path("authority.pem")));
        node.start_node(&kind.flags());
        hub.await_node("worker", "ready");
        Self { repo: Repo::new(&hub, "repo"), hub, node, tls, lab }
    }

    #[track_caller]
    pub(crate) fn set_secret(&self, name: &str, value: &str, flags: &[&str]) {
        self.hub.muster_with_input(&[&["secret", "set", name], flags].concat(), value).exits(0);
    }

    /// The latest job's contacts, as `verdict [METHOD ]host:port[/path]`.
    #[track_caller]
    pub(crate) fn contacts(&self) -> Vec<String> {
        let listed = self.hub.json(&["egress", "list", &self.latest_job()]);
        let line = |contact: &serde_json::Value| {
            let part = |name: &str| contact[name].as_str().unwrap_or_default().to_owned();
            format!(
                "{} {} {}:{}{}",
                part("verdict"),
                part("method"),
                part("host"),
                contact["port"],
                part("path")
            )
            .replace("  ", " ")
        };
        listed.as_array().unwrap().iter().map(line).collect()
    }

    pub(crate) fn latest_job(&self) -> String {
        crate::lab::text(&self.hub.json(&["jobs"])[0]["id"]).to_owned()
    }

    /// Speaks only HTTP/2. It answers with the request's `authorization`, in the body and in a trailer.
    pub(crate) fn http2_echo(&self) -> String {
        let (listener, mut config) =
            (std::net::TcpListener::bind("127.0.0.2:0").unwrap(), self.tls.config.clone());
        let host = listener.local_addr().unwrap().to_string();
        config.alpn_protocols = vec![b"h2".to_vec()];
        listener.set_nonblocking(true).unwrap();
        let echo = |request: hyper::Request<Incoming>| async move {
            let key = request.headers()["authorization"].clone();
            let body = Bytes::from(format!(
                "{:?} {} bytes: {}\n",
                request.version(),
                key.len(),
                key.to_str().unwrap()
            ));
            let frames =
                [Frame::data(body), Frame::trailers([(hyper::header::ETAG, key)].into_iter().collect())];
            hyper::Response::builder().body(http_body_util::StreamBody::new(tokio_stream::iter(
                frames.map(Ok::<_, std::io::Error>),
            )))
        };
        let serve = async move {
            let (listener, acceptor) = (
                tokio::net::TcpListener::from_std(listener).unwrap(),
                tokio_rustls::TlsAcceptor::from(Arc::new(config)),
            );
            while let Ok((stream, _)) = listener.accept().await {
                if let Ok(stream) = acceptor.accept(stream).await {
                    let server = hyper::server::conn::http2::Builder::new(TokioExecutor::new());
                    tokio::spawn(
                        server.serve_connection(TokioIo::new(stream), hyper::service::service_fn(echo)),
                    );
                }
            }
        };
        std::thread::spawn(|| {
            tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(serve)
        });
        host
    }
}

impl Kind {
    /// The same executor, with Python and Node.
    pub(crate) fn with_languages(self) -> Self {
        match self {
            Self::Docker(image) => Self::Docker(format!("{image}-languages").leak()),
            Self::Host => Self::Host,
        }
    }
}

/// The processes whose arguments are `muster internal NAME`, and which hold a file under that folder.
pub(crate) fn helpers(name: &str, folder: &std::path::Path) -> Vec<rustix::process::Pid> {
    let is_one = |process: &std::path::PathBuf| {
        std::fs::read(process.join("cmdline"))
            .is_ok_and(|line| line == format!("muster\0internal\0{name}\0").as_bytes())
            && crate::lab::entries(&process.join("fd"))
                .iter()
                .any(|file| file.read_link().is_ok_and(|file| file.starts_with(folder)))
    };
    let pid = |process: std::path::PathBuf| {
        rustix::process::Pid::from_raw(process.file_name()?.to_str()?.parse().ok()?)
    };
    crate::lab::entries("/proc".as_ref()).into_iter().filter(is_one).filter_map(pid).collect()
}
