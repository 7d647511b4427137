//! A real image registry on loopback, which wants a password.

use crate::lab::components::output_of;
use crate::lab::{Lab, Machine, Running, eventually};
use std::process::Child;

pub(crate) const USER: &str = "bot";
/// In base64 it has characters that differ between the standard and the URL-safe kind.
pub(crate) const PASSWORD: &str = "horse???battery~~~";
const PASSWORD_BCRYPT: &str = "$2b$04$RCf4sU8CjM4G3EPKcWz5TeZnGD3Dlym0KEwfQxpGLFhQynpmDj.Om";

pub(crate) fn program() -> Result<String, String> {
    let program = concat!(env!("CARGO_MANIFEST_DIR"), "/target/registry/usr/bin/docker-registry");
    let found = output_of(program, &["--version"]).map(|_| program.to_owned());
    found.map_err(|why| format!("no registry; tests/run unpacks one: {why}"))
}

pub(crate) struct Registry {
    pub address: String,
    /// Its only file is busybox, as `/bin/cat`. The engine does not have it at first.
    pub image: String,
    server: Child,
}

impl Registry {
    pub(crate) fn start(lab: &Lab, program: &str) -> Self {
        let machine = lab.machine("registry");
        let home = machine.user_home.display();
        let config = format!(
            "version: 0.1\nstorage: {{filesystem: {{rootdirectory: {home}/data}}}}\nhttp: {{addr: '127.0.0.1:0'}}\n\
             auth: {{htpasswd: {{realm: test, path: {home}/passwords}}}}\n"
        );
        std::fs::write(machine.user_home.join("config.yml"), config).unwrap();
        std::fs::write(machine.user_home.join("passwords"), format!("{USER}:{PASSWORD_BCRYPT}\n")).unwrap();
        let log = machine.user_home.join("log");
        let mut command = machine.program(program, &["serve", "config.yml"]);
        command.stdout(std::process::Stdio::null()).stderr(std::fs::File::create(&log).unwrap());
        let mut registry =
            Self { server: command.spawn().unwrap(), address: String::new(), image: String::new() };
        registry.address = eventually("the registry listens", || {
            let log = std::fs::read_to_string(&log).ok()?;
            Some(log.split_once("listening on ")?.1.split_once('"')?.0.to_owned())
        });
        registry.image = format!("{}/team/tools:1", registry.address);
        registry.log_in(&machine);
        machine.shell(&format!(
            "mkdir bin; cp $(command -v busybox) bin/cat; tar --mode=755 -c bin | docker import - {0}; docker push {0}",
            registry.image
        ));
        registry.forget_image();
        registry
    }

    /// With Docker's own command.
    pub(crate) fn log_in(&self, machine: &Machine) {
        let arguments = ["login", "--username", USER, "--password", PASSWORD, &self.address];
        Running::start(machine.program("docker", &arguments)).finish().exits(0);
    }

    /// So that the next job has to pull it.
    pub(crate) fn forget_image(&self) {
        output_of("docker", &["image", "rm", "--force", &self.image]).unwrap();
    }
}

impl Drop for Registry {
    fn drop(&mut self) {
        let _ = output_of("docker", &["image", "rm", "--force", &self.image]);
        let _ = self.server.kill().and_then(|()| self.server.wait());
    }
}
