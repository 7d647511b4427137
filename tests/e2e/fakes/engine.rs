//! Sockets that stand where Docker Engine's does.

use crate::fakes::http::{self, Request};
use serde_json::Value;
use std::io::{BufReader, Write};
use std::net::Shutdown;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;

fn listen(socket: &Path, serve: impl Fn(UnixStream) + Clone + Send + 'static) {
    let listener = UnixListener::bind(socket).unwrap();
    std::thread::spawn(move || {
        for client in listener.incoming().flatten() {
            let serve = serve.clone();
            std::thread::spawn(move || serve(client));
        }
    });
}

/// Answers as some other product does.
pub(crate) fn look_alike(socket: &Path, version: Value, info: Value) {
    listen(socket, move |mut client| {
        if let Some(request) = Request::read(&mut BufReader::new(&client)) {
            let answer = if request.path().ends_with("/version") { &version } else { &info };
            http::respond(
                &mut client,
                "200 OK",
                &["Content-Type: application/json"],
                answer.to_string().as_bytes(),
            );
        }
    });
}

/// Passes requests on to the real engine. `alter` may change one, or return false to hang up instead.
pub(crate) fn relay(socket: &Path, alter: impl Fn(&mut Request) -> bool + Clone + Send + 'static) {
    let real = std::env::var("DOCKER_HOST")
        .map_or("/var/run/docker.sock".to_owned(), |host| host.replace("unix://", ""));
    listen(socket, move |client| {
        let mut engine = UnixStream::connect(&real).unwrap();
        let (mut answers, mut back) = (engine.try_clone().unwrap(), client.try_clone().unwrap());
        std::thread::spawn(move || (std::io::copy(&mut answers, &mut back), back.shutdown(Shutdown::Both)));
        let mut requests = BufReader::new(&client);
        while let Some(request) =
            Request::read(&mut requests).and_then(|mut request| alter(&mut request).then_some(request))
        {
            let kept = request.headers.iter().filter(|(name, _)| name != "content-length");
            let headers: String = kept.map(|(name, value)| format!("{name}: {value}\r\n")).collect();
            let Request { method, target, body, .. } = &request;
            let head =
                format!("{method} {target} HTTP/1.1\r\n{headers}content-length: {}\r\n\r\n", body.len());
            let _ = engine.write_all(&[head.as_bytes(), body].concat());
        }
        let _ = engine.shutdown(Shutdown::Both);
    });
}

/// A relay that changes the `HostConfig` of each container, as an engine with other defaults would.
pub(crate) fn misconfigured(socket: &Path, change: fn(&mut Value)) {
    relay(socket, move |request| {
        change_container(request, change);
        true
    });
}

pub(crate) fn change_container(request: &mut Request, change: fn(&mut Value)) {
    if request.path().ends_with("/containers/create") {
        let mut container: Value = serde_json::from_slice(&request.body).unwrap();
        change(&mut container["HostConfig"]);
        request.body = container.to_string().into_bytes();
    }
}
