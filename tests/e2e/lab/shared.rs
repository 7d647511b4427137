//! A database and a bucket prefix on the servers of `tests/servers`, for hubs to share.

use crate::fakes::relay::Relay;
use crate::lab::components::output_of;
use crate::lab::{Lab, Machine, until};
use muster_common::base::home::Daemon;
use muster_common::base::ids::random_id;

pub(crate) struct Shared {
    /// The server's URL, with no database.
    pub server: String,
    pub name: String,
    s3: String,
    key: String,
}

fn variable(name: &str) -> Result<String, String> {
    std::env::var(name).map_err(|_| format!("{name} is not set; tests/run starts that server"))
}

fn relay_to(url: &str) -> (Relay, String) {
    let address = url.rsplit(['@', '/']).next().unwrap();
    let relay = Relay::before(address.parse().unwrap());
    let relayed = url.replace(address, &relay.address);
    (relay, relayed)
}

impl Shared {
    pub(crate) fn new() -> Result<Self, String> {
        let (server, s3, name) =
            (variable("TEST_POSTGRES")?, variable("TEST_S3")?, format!("test_{}", random_id()));
        output_of("psql", &["-Xq", &format!("{server}/postgres"), "-c", &format!("CREATE DATABASE {name}")])?;
        Ok(Self { server, s3, key: muster_common::base::keys::sha256_hex(name.as_bytes()), name })
    }

    pub(crate) fn database(&self) -> String {
        format!("{}/{}", self.server, self.name)
    }

    pub(crate) fn query(&self, sql: &str) -> String {
        output_of("psql", &["-XqAt", &self.database(), "-c", sql]).unwrap()
    }

    /// Everything but the master key.
    pub(crate) fn reached_from(&self, machine: &Machine) -> Machine {
        let variables = [
            ("MUSTER_DATABASE", self.database()),
            ("MUSTER_BLOBS", format!("s3://muster/{}", self.name)),
            ("AWS_ENDPOINT_URL", self.s3.clone()),
            ("AWS_ALLOW_HTTP", "true".to_owned()),
            ("AWS_ACCESS_KEY_ID", "test".to_owned()),
            ("AWS_SECRET_ACCESS_KEY", "test-secret".to_owned()),
            // A busy machine must not depose a leader that a test counts on.
            ("MUSTER_LEADER_LEASE", "60s".to_owned()),
        ];
        variables.iter().fold(machine.clone(), |machine, (name, value)| machine.with_env(name, value))
    }

    /// A machine for a hub, which is not running yet.
    pub(crate) fn machine(&self, lab: &Lab, name: &str) -> Machine {
        self.reached_from(&lab.machine(name)).with_env("MUSTER_MASTER_KEY", &self.key)
    }

    /// With relays before its database and its bucket.
    pub(crate) fn relayed(&self, hub: &Machine) -> (Machine, Relay, Relay) {
        let ((to_database, server), (to_bucket, s3)) = (relay_to(&self.server), relay_to(&self.s3));
        let hub = hub.with_env("MUSTER_DATABASE", &format!("{server}/{}", self.name));
        (hub.with_env("AWS_ENDPOINT_URL", &s3), to_database, to_bucket)
    }
}

impl Machine {
    pub(crate) fn hub_log(&self) -> String {
        std::fs::read_to_string(self.home().log_file(Daemon::Hub)).unwrap()
    }

    /// Waits until the latest of the hub's words on leading is this.
    #[track_caller]
    pub(crate) fn await_state(&self, expected: &str) {
        until(&format!("the hub {expected}"), || {
            let log = self.hub_log();
            let mut words =
                log.lines().filter(|line| ["leads", "stands by"].iter().any(|word| line.contains(word)));
            words.next_back().is_some_and(|line| line.contains(expected))
        });
    }
}
