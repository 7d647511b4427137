//! The instructions, skills and MCP servers that admins keep for agents, and the files that people upload for them.

use crate::access::audit::AuditTarget;
use crate::access::policy::Policy;
use crate::access::{Action, Actor, Resource, authorize};
use crate::repos::Repositories;
use crate::storage::Storage;
use crate::storage::blobs::Key;
use crate::storage::db::StoreResult;
use crate::storage::db::engine::sql;
use muster_common::agent::context::{self, Attachment, ContextItem, Kind, MAX_BYTES};
use muster_common::base::ids::{Name, RepositoryId};
use muster_common::base::keys::sha256_hex;
use muster_common::base::text::quoted;
use muster_common::base::wire;
use muster_common::network::Selector;
use muster_common::{Error, Result, require};
use muster_proto::v1 as proto;
use std::sync::Arc;
use tokio_stream::{Stream, StreamExt};

/// For the fleet, and for each repository. A job's record holds all that it is given.
const MAX_ITEMS: usize = 50;
const MAX_STORED: usize = 256 << 10;
/// What one person may upload in an hour, before any of it can be freed.
const MAX_IN_AN_HOUR: u64 = 1 << 30;

pub(crate) struct AgentContext {
    pub storage: Storage,
    pub policy: Policy,
    pub repositories: Arc<Repositories>,
}

fn scope(repository: Option<&RepositoryId>) -> &str {
    repository.map_or("", RepositoryId::as_str)
}

pub(super) async fn all_items(storage: &Storage) -> StoreResult<Vec<ContextItem>> {
    storage
        .db
        .all(sql("SELECT record FROM agent_context ORDER BY repository, kind, name"), |row| row.json(0))
        .await
}

impl AgentContext {
    pub(crate) async fn upload(
        &self,
        caller: &Actor,
        mut chunks: impl Stream<Item = Result<proto::AttachmentChunk>> + Unpin,
    ) -> Result<proto::Attachment> {
        authorize(caller, Action::SubmitJob, Resource::Hub)?;
        self.repositories.check_room_for_new_work()?;
        let now = crate::clock::now().as_millisecond();
        let recent = sql(
            "SELECT CAST(COALESCE(SUM(size), 0) AS BIGINT) FROM uploads WHERE owner = $1 AND added_at > $2",
        );
        let recent = self
            .storage
            .db
            .total(recent.text(&caller.name).integer(now - 3_600_000), |row| row.number::<u64>(0))
            .await?;
        muster_common::refuse_unless!(
            recent < MAX_IN_AN_HOUR,
            "you have attached 1 GiB within an hour, which is the most; try again later"
        );
        let (mut size, mut digest) = (0, ring::digest::Context::new(&ring::digest::SHA256));
        let pieces = (&mut chunks).map(|chunk| {
            let data = chunk?.data;
            size += data.len() as u64;
            require!(
                size <= MAX_BYTES,
                "a file for an agent holds at most {} MiB; put it in the repository",
                MAX_BYTES >> 20
            );
            digest.update(&data);
            Ok(data)
        });
        let (file, key) = (self.repositories.receive_file(Vec::new(), pieces).await?, Key::new_attachment());
        let sha256 = hex::encode(digest.finish());
        self.storage.blobs.put_file(&key, file).await?;
        let insert =
            sql("INSERT INTO uploads (blob, owner, size, sha256, added_at) VALUES ($1, $2, $3, $4, $5)");
        self.storage
            .db
            .write(vec![
                insert.text(&key.0).text(&caller.name).integer(size as i64).text(&sha256).integer(now),
            ])
            .await?;
        Ok(proto::Attachment { size, sha256, blob: key.0, ..Default::default() })
    }

    /// Each must be one that `owner` has uploaded, or one of `known`.
    pub(super) async fn check_uploaded(
        &self,
        files: &[Attachment],
        owner: &Name,
        known: &[Attachment],
    ) -> Result<()> {
        for file in files {
            self.storage
                .freed
                .check_kept(&Key(file.blob.clone()), &format!("the attachment {}", quoted(&file.name)))
                .await?;
            let query =
                sql("SELECT 1 FROM uploads WHERE blob = $1 AND owner = $2 AND size = $3 AND sha256 = $4");
            let query = query.text(&file.blob).text(owner).integer(file.size as i64).text(&file.sha256);
            let is_there = known.contains(file) || self.storage.db.one(query, |_| Ok(())).await?.is_some();
            require!(
                is_there,
                "the hub has no upload of yours for {}; send the file again",
                quoted(&file.name)
            );
        }
        Ok(())
    }

    pub(crate) async fn list(&self, caller: &Actor) -> Result<Vec<proto::ContextItem>> {
        authorize(caller, Action::ReadFleet, Resource::Hub)?;
        let mut visible = Vec::new();
        for item in all_items(&self.storage).await? {
            let may_read = match &item.repository {
                Some(id) => self
                    .repositories
                    .repository(id)
                    .await?
                    .is_some_and(|row| caller.may(Action::ReadRepository, &row)),
                None => true,
            };
            visible.extend(may_read.then(|| item.into()));
        }
        Ok(visible)
    }

    pub(crate) async fn set(
        &self,
        caller: &Actor,
        mut request: proto::ContextItem,
    ) -> Result<proto::ContextItem> {
        caller
            .audited(Action::SetContext, target(&request), async move {
                request.repository = self.whole_id(caller, Action::SetContext, request.repository.take()).await?;
                let item = ContextItem::try_from(request)?;
                self.check_uploaded(item.files(), &caller.name, &[]).await?;
                if let Some((url, _)) = item.remote() {
                    self.policy.current().await?.pick_all(&[Selector::Rule(context::rule_for(url)?)], caller.is_admin())?;
                }
                let mut beside = self.of_scope(item.repository.as_ref()).await?;
                beside.retain(|other| (other.kind(), &other.name) != (item.kind(), &item.name));
                let record = serde_json::json!(item).to_string();
                require!(
                    beside.len() < MAX_ITEMS && serde_json::json!(beside).to_string().len() + record.len() <= MAX_STORED,
                    "the fleet and each repository have at most {MAX_ITEMS} items, with {} KiB of text; remove one first",
                    MAX_STORED >> 10
                );
                let upsert = sql("INSERT INTO agent_context (repository, kind, name, record) VALUES ($1, $2, $3, $4)
                    ON CONFLICT (repository, kind, name) DO UPDATE SET record = excluded.record");
                let upsert = upsert.text(scope(item.repository.as_ref())).text(item.kind()).text(&item.name).text(record);
                // No job may take a skill's file as its own, since removing the job would delete it.
                let taken = item.files().iter().map(|file| sql("UPDATE uploads SET owner = '' WHERE blob = $1").text(&file.blob));
                self.storage.db.write(taken.chain([upsert]).collect()).await?;
                Ok(item.into())
            })
            .await
    }

    pub(crate) async fn remove(&self, caller: &Actor, request: proto::ContextItem) -> Result<()> {
        caller
            .audited(Action::RemoveContext, target(&request), async move {
                let repository = wire::parse_optional(
                    self.whole_id(caller, Action::RemoveContext, request.repository).await?,
                )?;
                let kind: Kind = wire::word(&request.kind, "kind of context")?;
                if self
                    .of_scope(repository.as_ref())
                    .await?
                    .iter()
                    .all(|item| (item.kind(), &item.name) != (kind, &request.name))
                {
                    let why = format!("there is no {kind} named {} there", quoted(&request.name));
                    return Err(Error::not_found(why).hint("`muster context list` lists what there is"));
                }
                let delete =
                    sql("DELETE FROM agent_context WHERE repository = $1 AND kind = $2 AND name = $3");
                Ok(self
                    .storage
                    .db
                    .write(vec![delete.text(scope(repository.as_ref())).text(kind).text(&request.name)])
                    .await?)
            })
            .await
    }

    async fn whole_id(
        &self,
        caller: &Actor,
        action: Action,
        repository: Option<String>,
    ) -> Result<Option<String>> {
        let Some(id) = repository else {
            return authorize(caller, action, Resource::Team(None)).map(|()| None);
        };
        Ok(Some(self.repositories.repository_for(caller, action, &id).await?.id.into()))
    }

    async fn of_scope(&self, repository: Option<&RepositoryId>) -> StoreResult<Vec<ContextItem>> {
        let query = sql("SELECT record FROM agent_context WHERE repository = $1 ORDER BY kind, name");
        self.storage.db.all(query.text(scope(repository)), |row| row.json(0)).await
    }

    /// The fleet's come first, without those that the repository has its own of.
    pub(super) async fn for_job(&self, repository: Option<&RepositoryId>) -> StoreResult<Vec<ContextItem>> {
        let own = if repository.is_some() { self.of_scope(repository).await? } else { Vec::new() };
        let mut items = self.of_scope(None).await?;
        items.retain(|item| own.iter().all(|other| (other.kind(), &other.name) != (item.kind(), &item.name)));
        Ok([items, own].concat())
    }
}

fn target(item: &proto::ContextItem) -> AuditTarget {
    let text_sha256 = (!item.text.is_empty()).then(|| sha256_hex(item.text.as_bytes()));
    AuditTarget::valid::<Name>(&item.name)
        .with("kind", item.kind.parse::<Kind>().ok())
        .with("repository", item.repository.as_ref().and_then(|id| id.parse::<RepositoryId>().ok()))
        .with("sha256", text_sha256)
}
