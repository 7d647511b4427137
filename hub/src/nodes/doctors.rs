//! Diagnoses for `muster doctor`. All who ask while a node makes one share it.

use crate::nodes::node_requests::silent;
use muster_common::base::ids::Name;
use muster_common::fleet::doctor::Diagnosis;
use std::collections::HashMap;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;
use tokio::sync::{mpsc, oneshot};
use tonic::Status;

const DIAGNOSIS_DEADLINE: Duration = Duration::from_secs(120);

pub(crate) type Patient = oneshot::Sender<String>;

/// The way to ask each connected node for a diagnosis.
#[derive(Default)]
pub(crate) struct Doctors(Mutex<HashMap<Name, mpsc::Sender<Patient>>>);

impl Doctors {
    pub(crate) fn open(&self, node: &Name) -> mpsc::Receiver<Patient> {
        let (door, patients) = mpsc::channel(16);
        self.0.lock().unwrap_or_else(PoisonError::into_inner).insert(node.clone(), door);
        patients
    }

    pub(crate) async fn ask(&self, node: &Name) -> Result<Diagnosis, Status> {
        let door = self.0.lock().unwrap_or_else(PoisonError::into_inner).get(node).cloned();
        let (patient, answer) = oneshot::channel();
        let asked = async {
            door?.send(patient).await.ok()?;
            tokio::time::timeout(DIAGNOSIS_DEADLINE, answer).await.ok()?.ok()
        };
        serde_json::from_str(&asked.await.ok_or_else(|| silent(node))?)
            .map_err(|error| Status::internal(format!("its answer is unreadable: {error}")))
    }
}
