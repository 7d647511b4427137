//! What the engine says of a workbench, for its user and for the hub.

use super::engine::Engine;
use super::workbench::{UI_PORT, Workbench};
use crate::Context;
use crate::client::Client;
use crate::ui::output;
use anyhow::Result;
use jiff::Timestamp;
use muster_common::base::home::{self, Home};
use muster_common::base::wire;
use muster_common::json::events::{CONTAINER_VERSION, ContainerKind, ContainerState};
use muster_proto::v1::{ContainerPort, ContainerStatus};
use serde_json::{Value, json};
use std::time::Duration;

/// A workbench needs no hub, so no command waits long for one.
const HUB_TIMEOUT: Duration = Duration::from_secs(2);

pub(super) struct State(ContainerStatus);

impl State {
    pub(super) async fn of(engine: &Engine, workbench: &Workbench) -> Result<Self> {
        let found = match engine.json(&["container", "inspect", &workbench.project]).await {
            Err(error) if error.to_string().contains("No such") => Value::Null,
            found => found?[0].clone(),
        };
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        let state = match found["State"]["Status"].as_str() {
            None => ContainerState::Removed,
            // It is dead, or being removed.
            Some(word) => word.parse().unwrap_or(ContainerState::Exited),
        };
        let started_at = text(&found["State"]["StartedAt"]).parse::<Timestamp>().ok();
        Ok(Self(ContainerStatus {
            version: CONTAINER_VERSION,
            id: text(&found["Id"]),
            image: text(&found["Config"]["Image"]),
            state: state.to_string(),
            ports: ports(&found["NetworkSettings"]["Ports"]),
            // One that never started has the year 1.
            started_at: started_at.map(Timestamp::as_millisecond).filter(|at| *at > 0),
            // A person may have one of each name on several machines.
            name: format!("{}@{}", workbench.name, home::host_name()),
            kind: ContainerKind::Workbench.to_string(),
            ..ContainerStatus::default()
        }))
    }

    pub(super) fn exists(&self) -> bool {
        self.0.state != ContainerState::Removed.to_string()
    }

    pub(super) fn is_running(&self) -> bool {
        self.0.state == ContainerState::Running.to_string()
    }

    pub(super) fn publishes(&self, port: u16) -> bool {
        self.0.ports.iter().any(|published| published.host_port == u32::from(port))
    }

    pub(super) fn url(&self) -> Option<String> {
        let ui = self.0.ports.iter().find(|port| port.container_port == u32::from(UI_PORT))?;
        Some(format!("http://127.0.0.1:{}", ui.host_port))
    }

    pub(super) fn to_json(&self, workbench: &Workbench) -> Value {
        let shared = muster_common::json::Container::value(&self.0);
        let if_any = |field: &str| Some(&shared[field]).filter(|_| self.exists());
        json!({
            "name": workbench.name,
            "id": if_any("id"),
            "image": if_any("image"),
            "state": self.0.state,
            "ports": shared["ports"],
            "started_at": shared["started_at"],
            "url": self.url(),
            "workspace": workbench.workspace(),
            "logins": workbench.logins(),
            "volume": workbench.volume(),
        })
    }

    pub(super) fn show(&self, context: &Context, workbench: &Workbench) -> Result<()> {
        if context.json {
            return output::json(&self.to_json(workbench));
        }
        let state =
            if self.exists() { self.0.state.clone() } else { format!("down; {}", workbench.how_to_start()) };
        let once_set_up = |text: String| Some(text).filter(|_| workbench.is_set_up());
        output::fields([
            ("name", Some(workbench.name.to_string())),
            ("state", Some(state)),
            ("url", self.url()),
            ("image", Some(self.0.image.clone())),
            ("started", self.0.started_at.and_then(|at| wire::timestamp(at).ok()).map(output::moment)),
            ("workspace", once_set_up(workbench.workspace().display().to_string())),
            (
                "logins",
                once_set_up(format!(
                    "{}, and the volume {}",
                    workbench.logins().display(),
                    workbench.volume()
                )),
            ),
        ])
    }

    /// Tells the hub, if there is one and it answers. It makes no event of what it knows already.
    pub(super) async fn publish(&self, home: &Home) {
        if let Ok(client) = Client::of_login(home) {
            let _ = tokio::time::timeout(HUB_TIMEOUT, client.events().report_workbench(self.0.clone())).await;
        }
    }
}

/// From `{"3001/tcp": [{"HostIp": "127.0.0.1", "HostPort": "3001"}]}`.
fn ports(published: &Value) -> Vec<ContainerPort> {
    let port = |inside: &str, binding: &Value| {
        let (number, protocol) = inside.split_once('/')?;
        Some(ContainerPort {
            host_ip: binding["HostIp"].as_str()?.to_owned(),
            host_port: binding["HostPort"].as_str()?.parse().ok()?,
            container_port: number.parse().ok()?,
            protocol: protocol.to_owned(),
        })
    };
    let all = published.as_object().into_iter().flatten();
    all.flat_map(|(inside, bindings)| {
        bindings.as_array().into_iter().flatten().filter_map(move |binding| port(inside, binding))
    })
    .collect()
}
