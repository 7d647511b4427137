//! Takes in an attempt's artifacts.

use super::NodeLinks;
use crate::access::{Action, Actor, Items, Resource, authorize};
use crate::storage::blobs::Key;
use muster_common::base::ids::AttemptId;
use muster_common::base::wire;
use muster_common::job::artifact::{
    Artifact, ArtifactKind, MAX_ARTIFACT_BYTES, MAX_ARTIFACTS, MAX_SERVICE_LOG,
};
use muster_common::{Error, require};
use muster_proto::v1::PutArtifactsRequest;
use std::collections::BTreeMap;
use tokio_stream::StreamExt;

fn check_limits(artifacts: &[Artifact], services: usize) -> Result<(), Error> {
    let (files, logs): (Vec<_>, Vec<_>) =
        artifacts.iter().partition(|artifact| artifact.kind == ArtifactKind::File);
    let bytes = files.iter().fold(0_u64, |sum, file| sum.saturating_add(file.size));
    require!(
        files.len() <= MAX_ARTIFACTS && bytes <= MAX_ARTIFACT_BYTES,
        "the artifacts are beyond a job's limits"
    );
    require!(
        logs.len() <= 2 * services && logs.iter().all(|log| log.size <= MAX_SERVICE_LOG as u64),
        "the logs of the services are beyond a job's limits"
    );
    Ok(())
}

impl NodeLinks {
    pub(crate) async fn put_artifacts(
        &self,
        caller: &Actor,
        mut messages: Items<PutArtifactsRequest>,
    ) -> Result<(), Error> {
        authorize(caller, Action::RunAttempts, Resource::Hub)?;
        let PutArtifactsRequest { attempt, artifacts, sent, .. } =
            messages.try_next().await?.unwrap_or_default();
        let (attempt, artifacts): (AttemptId, Vec<Artifact>) =
            (wire::required(attempt, "attempt")?.try_into()?, wire::convert_all(artifacts)?);
        check_limits(&artifacts, self.assigned(&caller.name, &attempt).await?.job.spec.services.len())?;
        let mut blobs = BTreeMap::new();
        let taken = async {
            for digest in sent {
                let artifact = artifacts
                    .iter()
                    .find(|artifact| artifact.sha256 == digest && !blobs.contains_key(&digest));
                let key = self
                    .keep_artifact(wire::required(artifact, "artifact for each digest")?, &mut messages)
                    .await?;
                blobs.insert(digest, key.0);
            }
            let (node, of, new) = (caller.name.clone(), attempt.clone(), blobs.clone());
            self.fleet
                .apply(move |fleet, _| fleet.set_artifacts(&node, &of, artifacts, new))
                .await
                .map(Some)
                .or(Ok(None))
        };
        let refusal = match taken.await {
            Ok(Some(true)) => return Ok(()),
            // The record may name the blobs or may not, so they stay.
            Ok(None) => return Err(Error::unavailable("the hub cannot save the artifacts now")),
            Ok(Some(false)) => self
                .assigned(&caller.name, &attempt)
                .await
                .err()
                .unwrap_or(Error::out_of_range("the hub lacks an artifact")),
            Err(error) => error,
        };
        self.blobs.remove_unless_pinned(&Vec::from_iter(blobs.into_values().map(Key))).await?;
        Err(refusal)
    }

    /// No message holds bytes of two artifacts.
    async fn keep_artifact(
        &self,
        artifact: &Artifact,
        messages: &mut Items<PutArtifactsRequest>,
    ) -> Result<Key, Error> {
        let (mut digest, mut size) = (ring::digest::Context::new(&ring::digest::SHA256), 0);
        let (hashed, received) = (&mut digest, &mut size);
        let pieces = async_stream::try_stream! {
            while *received < artifact.size {
                let Some(message) = messages.try_next().await? else { break };
                hashed.update(&message.data);
                *received += message.data.len() as u64;
                yield message.data;
            }
        };
        let file = self.repositories.receive_file(Vec::new(), Box::pin(pieces)).await?;
        require!(
            size == artifact.size && hex::encode(digest.finish()) == artifact.sha256,
            "an artifact did not arrive whole"
        );
        let key = Key::new_artifact();
        self.blobs.put_file(&key, file).await?;
        Ok(key)
    }
}
