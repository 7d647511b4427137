//! Asks the Docker Engine what a node has left there. Every test does, and `docker` itself takes long to start.

use crate::lab::eventually;
use serde_json::{Value, json};
use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

pub(super) fn containers(label: &str) -> Vec<Value> {
    list("/containers/json?all=true&", label)
}

pub(super) fn images(label: &str) -> Vec<Value> {
    list("/images/json?", label)
}

/// A machine without an engine has nothing in it.
fn list(target: &str, label: &str) -> Vec<Value> {
    let socket = std::env::var("DOCKER_HOST").unwrap_or("/var/run/docker.sock".to_owned());
    let filters: String =
        form_urlencoded::byte_serialize(json!({"label": [label]}).to_string().as_bytes()).collect();
    // A listing can fail while another test removes something.
    eventually("the engine lists what it has", || {
        let Ok(mut engine) = UnixStream::connect(socket.trim_start_matches("unix://")) else {
            return Some(Vec::new());
        };
        let (request, mut answer) =
            (format!("GET {target}filters={filters} HTTP/1.0\r\n\r\n"), String::new());
        engine.write_all(request.as_bytes()).and_then(|()| engine.read_to_string(&mut answer)).ok()?;
        serde_json::from_str(answer.split_once("\r\n\r\n")?.1).ok()
    })
}
