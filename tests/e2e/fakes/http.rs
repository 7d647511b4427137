//! Just enough HTTP/1.1 for the servers that the tests start on loopback.

use rustls::pki_types::PrivatePkcs8KeyDer;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::sync::Arc;

#[derive(Clone, Debug)]
pub(crate) struct Request {
    pub method: String,
    pub target: String,
    /// Names in lower case.
    pub headers: Vec<(String, String)>,
    pub body: Vec<u8>,
}

impl Request {
    pub(crate) fn read(reader: &mut impl BufRead) -> Option<Self> {
        let head: Vec<String> =
            reader.lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
        let mut first = head.first()?.split(' ').map(str::to_owned);
        let headers = head[1..].iter().filter_map(|line| line.split_once(':'));
        let headers = headers.map(|(name, value)| (name.to_lowercase(), value.trim().to_owned())).collect();
        let mut request = Self { method: first.next()?, target: first.next()?, headers, body: Vec::new() };
        request.body =
            vec![0; request.header("content-length").map_or(Some(0), |length| length.parse().ok())?];
        reader.read_exact(&mut request.body).ok()?;
        Some(request)
    }

    pub(crate) fn header(&self, name: &str) -> Option<&str> {
        self.headers.iter().find(|(found, _)| found == name).map(|(_, value)| value.as_str())
    }

    pub(crate) fn path(&self) -> &str {
        self.target.split('?').next().unwrap()
    }
}

pub(crate) fn respond(out: &mut dyn Write, status: &str, headers: &[&str], body: &[u8]) {
    let headers: String = headers.iter().map(|header| format!("{header}\r\n")).collect();
    let head =
        format!("HTTP/1.1 {status}\r\n{headers}Content-Length: {}\r\nConnection: close\r\n\r\n", body.len());
    let _ = out.write_all(&[head.as_bytes(), body].concat()).and_then(|()| out.flush());
}

pub(crate) trait Stream: Read + Write {}
impl<T: Read + Write> Stream for T {}

/// A certificate authority of the test's own, and a server certificate from it for loopback.
pub(crate) struct Tls {
    pub authority_pem: String,
    pub config: rustls::ServerConfig,
}

impl Tls {
    pub(crate) fn new() -> Self {
        // The default curve is P-384, which is many times slower.
        let new_key = || rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap();
        let mut params = rcgen::CertificateParams::default();
        params.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
        params.distinguished_name.push(rcgen::DnType::CommonName, "Test authority");
        let authority = rcgen::CertifiedIssuer::self_signed(params, new_key()).unwrap();
        let key = new_key();
        let params = rcgen::CertificateParams::new(
            ["127.0.0.1", "127.0.0.2", "127.0.0.3", "localhost", "*.example.com"].map(str::to_owned),
        )
        .unwrap();
        let chain = vec![params.signed_by(&key, &authority).unwrap().der().clone()];
        let builder =
            rustls::ServerConfig::builder_with_provider(muster_common::base::keys::crypto_provider());
        let builder = builder.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
        let config =
            builder.with_single_cert(chain, PrivatePkcs8KeyDer::from(key.serialize_der()).into()).unwrap();
        Self { authority_pem: authority.pem(), config }
    }
}

/// Serves one request on each connection, until the tests end. Returns the port.
pub(crate) fn serve(
    tls: Option<&Tls>,
    handle: impl Fn(Request, &mut dyn Stream) + Send + Sync + 'static,
) -> u16 {
    serve_at("127.0.0.1", tls, handle)
}

/// A job's `NO_PROXY` covers 127.0.0.1, so a server for jobs takes 127.0.0.2 or 127.0.0.3.
pub(crate) fn serve_at(
    address: &str,
    tls: Option<&Tls>,
    handle: impl Fn(Request, &mut dyn Stream) + Send + Sync + 'static,
) -> u16 {
    let (listener, handle) = (TcpListener::bind((address, 0)).unwrap(), Arc::new(handle));
    let (port, tls) = (listener.local_addr().unwrap().port(), tls.map(|tls| Arc::new(tls.config.clone())));
    std::thread::spawn(move || {
        for mut socket in listener.incoming().flatten() {
            let (handle, tls) = (handle.clone(), tls.clone());
            std::thread::spawn(move || {
                let answer = |mut stream: &mut dyn Stream| {
                    if let Some(request) = Request::read(&mut BufReader::new(&mut stream)) {
                        handle(request, stream);
                    }
                };
                const TLS_HANDSHAKE: u8 = 22;
                let mut first = [0];
                match tls {
                    None if socket.peek(&mut first).is_ok() && first == [TLS_HANDSHAKE] => {
                        respond(&mut socket, "400 Not TLS", &[], b"")
                    }
                    None => answer(&mut socket),
                    Some(config) => {
                        let mut stream =
                            rustls::StreamOwned::new(rustls::ServerConnection::new(config).unwrap(), socket);
                        answer(&mut stream);
                        stream.conn.send_close_notify();
                        let _ = stream.flush();
                    }
                }
            });
        }
    });
    port
}

/// Serves the files in a folder, which is all that git's "dumb" protocol needs.
pub(crate) fn send_file(out: &mut dyn Write, folder: &std::path::Path, path: &str) {
    match std::fs::read(folder.join(path.trim_start_matches('/'))) {
        Ok(bytes) => respond(out, "200 OK", &[], &bytes),
        Err(_) => respond(out, "404 Not Found", &[], b""),
    }
}
