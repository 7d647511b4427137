//! A TCP relay in front of a server, with which a test freezes or cuts one machine's link.

use crate::lab::{Lab, Machine};
use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Condvar, Mutex};

#[derive(Clone, Copy, Default, PartialEq)]
enum Mode {
    #[default]
    Open,
    Frozen,
    Cut,
    Closed,
}

#[derive(Default)]
struct Line {
    mode: Mutex<Mode>,
    changed: Condvar,
    sockets: Mutex<Vec<TcpStream>>,
}

pub(crate) struct Relay {
    pub address: String,
    line: Arc<Line>,
}

impl Relay {
    /// The hub must be running. It keeps its port across a restart.
    pub(crate) fn to(hub: &Machine) -> Self {
        Self::before(muster_hub::Listening::of(&hub.home()).unwrap().bound)
    }

    pub(crate) fn before(target: std::net::SocketAddr) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let relay = Self { address: listener.local_addr().unwrap().to_string(), line: Arc::default() };
        let line = relay.line.clone();
        std::thread::spawn(move || {
            for near in listener.incoming().flatten() {
                // Held until the sockets are on the list, so that a cut misses none.
                let mode = line.mode.lock().unwrap();
                match *mode {
                    Mode::Closed => return,
                    Mode::Cut => {}
                    _ => TcpStream::connect(target).into_iter().for_each(|far| line.join(&near, &far)),
                }
            }
        });
        relay
    }

    /// Connections stay open, and nothing passes.
    pub(crate) fn freeze(&self) {
        self.line.set(Mode::Frozen);
    }

    /// Connections are closed, and so is each new one.
    pub(crate) fn cut(&self) {
        self.line.set(Mode::Cut);
    }

    /// What a freeze held back is delivered late.
    pub(crate) fn heal(&self) {
        self.line.set(Mode::Open);
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.line.set(Mode::Closed);
        let _wakes_the_listener = TcpStream::connect(&self.address);
    }
}

impl Line {
    fn set(&self, new: Mode) {
        let mut mode = self.mode.lock().unwrap();
        *mode = new;
        if matches!(new, Mode::Cut | Mode::Closed) {
            self.sockets.lock().unwrap().drain(..).for_each(|socket| drop(socket.shutdown(Shutdown::Both)));
        }
        self.changed.notify_all();
    }

    fn join(self: &Arc<Self>, near: &TcpStream, far: &TcpStream) {
        for (from, to) in [(near, far), (far, near)] {
            let _ = from.set_nodelay(true);
            self.sockets.lock().unwrap().push(from.try_clone().unwrap());
            let (line, from, to) = (self.clone(), from.try_clone().unwrap(), to.try_clone().unwrap());
            std::thread::spawn(move || line.carry(from, to));
        }
    }

    fn carry(&self, mut from: TcpStream, mut to: TcpStream) {
        let mut buffer = vec![0; 64 << 10];
        loop {
            let length = from.read(&mut buffer).unwrap_or(0);
            // A frozen line holds back the end of a stream too.
            drop(self.changed.wait_while(self.mode.lock().unwrap(), |mode| *mode == Mode::Frozen));
            if length == 0 || to.write_all(&buffer[..length]).is_err() {
                return drop(to.shutdown(Shutdown::Both));
            }
        }
    }
}

impl Lab {
    /// An enrolled node that is not running yet, and reaches the hub only through the relay.
    pub(crate) fn joined_through_relay(&self, hub: &Machine, name: &str) -> (Machine, Relay) {
        let (node, relay) = (self.machine(name), Relay::to(hub));
        let token = hub.token(&["--role", "node"]);
        node.ok(&["node", "join", &token, "--name", name, "--hub", &relay.address]);
        (node, relay)
    }
}
