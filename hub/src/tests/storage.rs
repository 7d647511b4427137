//! Each runs on SQLite, and on the PostgreSQL server of `tests/servers`. The end-to-end tests in `shared_hubs.rs` take
//! the statements about jobs there.

use crate::access::audit::{AuditLog, AuditRow};
use crate::access::people::People;
use crate::access::policy::Policy;
use crate::daemon::storage_check::has_work;
use crate::fleet::rows::outcomes::LastRows;
use crate::fleet::{JobStore, SaveHook};
use crate::jobs::Logs;
use crate::jobs::logs::rows::ChunkContent;
use crate::repos::Repositories;
use crate::repos::forge::Forges;
use crate::repos::rows::SharedPack;
use crate::storage::blobs::{Blobs, Key};
use crate::storage::db::engine::sql;
use crate::storage::db::*;
use crate::storage::freed::Freed;
use crate::storage::{Storage, events};
use crate::test_servers;
use crate::tests::storage::events::EventLog;
use jiff::Timestamp;
use muster_common::base::ids::{AttemptId, JobId, Name, PackId, RepositoryId};
use muster_common::base::sealing::SealingKey;
use muster_common::fleet::audit::{Outcome, Via};
use muster_common::fleet::role::Role;
use muster_proto::v1::event::Status;
use muster_proto::v1::{ContainerStatus, ListAuditRequest};
use std::sync::Arc;
use std::time::Duration;

const LONG: Duration = Duration::from_secs(600);

enum Database {
    Sqlite(tempfile::TempDir),
    Postgres(String),
}

/// The owners of the tables, with no background work that could write beside a test.
struct Rows {
    db: Db,
    people: People,
    policy: Policy,
    audit: AuditLog,
    events: EventLog,
    freed: Freed,
    logs: Logs,
    jobs: JobStore,
    repositories: Repositories,
    _folder: tempfile::TempDir,
}

impl Database {
    async fn both() -> Vec<Self> {
        let postgres = test_servers::postgres_url().await.map(Self::Postgres);
        [Self::Sqlite(tempfile::tempdir().unwrap())].into_iter().chain(postgres).collect()
    }

    /// As a hub that takes over from any earlier one, whose lease has run out unknown to it.
    async fn rows(&self) -> Rows {
        let (db, folder) = (self.open().await.unwrap(), tempfile::tempdir().unwrap());
        let Storage { blobs, events, freed, .. } =
            Storage::new(db.clone(), Blobs::open(&folder.path().join("blobs"), None).unwrap());
        let people = crate::daemon::wiring::people(&db);
        let forges = Forges::new(
            folder.path(),
            db.clone(),
            Arc::new(SealingKey::read_or_create(&folder.path().join("key")).unwrap()),
            &[],
        )
        .unwrap();
        let hook = SaveHook { statement: crate::publishing::first_publication, written: Arc::default() };
        Rows {
            repositories: Repositories::new(
                folder.path(),
                db.clone(),
                blobs.clone(),
                people.clone(),
                Arc::new(forges),
                Arc::default(),
            )
            .unwrap(),
            policy: Policy::new(db.clone()),
            audit: AuditLog::open(db.clone()).await.unwrap(),
            logs: Logs::new(db.clone(), blobs, Default::default()),
            jobs: JobStore::new(db.clone(), events.clone(), hook),
            people,
            events,
            freed,
            db,
            _folder: folder,
        }
    }

    async fn open(&self) -> anyhow::Result<Db> {
        let url = match self {
            Self::Sqlite(folder) => return Db::open(&folder.path().join("hub.db")).await,
            Self::Postgres(url) => url,
        };
        let candidate = Candidate::connect(&Postgres::at(url, &[])?).await?;
        candidate.db().write(vec![sql("UPDATE lease SET expires_at = '2000-01-01'")]).await?;
        Ok(candidate.take_over(LONG).await?.unwrap().0)
    }
}

/// Runs the block once with each kind of store.
macro_rules! on_both {
    ($store:ident, $test:block) => {
        for database in Database::both().await {
            let $store = database.rows().await;
            $test
        }
    };
}

fn name(text: &str) -> Name {
    text.parse().unwrap()
}

#[tokio::test]
async fn a_hub_that_was_replaced_can_write_nothing() {
    for database in Database::both().await {
        let (old, new) = (database.rows().await, database.rows().await);
        let refusal =
            old.people.enrol(None, &name("ops"), Role::Admin, "key", crate::clock::now()).await.unwrap_err();
        assert!(refusal.to_string().contains("another hub"), "{refusal}");
        assert!(new.people.person(&name("ops")).await.unwrap().is_none());
        new.people.enrol(None, &name("ops"), Role::Admin, "key", crate::clock::now()).await.unwrap();
    }
}

#[tokio::test]
async fn a_conflict_undoes_its_own_write_and_no_other_in_the_batch() {
    on_both!(store, {
        let (one, other, now) = (name("one"), name("other"), crate::clock::now());
        let (first, second, absent, group, third) = tokio::join!(
            store.people.enrol(None, &one, Role::Viewer, "a", now),
            store.people.enrol(None, &other, Role::Viewer, "a", now),
            store.people.remove_token("absent"),
            store.policy.save_ceiling(Some(&[])),
            store.people.enrol(None, &one, Role::Viewer, "b", now),
        );
        assert!(first.is_ok() && group.is_ok() && third.is_ok());
        assert!(matches!((second, absent), (Err(StoreError::Conflict(_)), Err(StoreError::Conflict(_)))));
        assert!(store.people.person(&other).await.unwrap().is_none());
        assert!(store.policy.current().await.unwrap().ceiling.is_some());
    });
}

#[tokio::test]
async fn a_long_write_keeps_its_order_and_one_that_fails_leaves_nothing() {
    on_both!(store, {
        let event = |id: u64| Status::Container(ContainerStatus { id: id.to_string(), ..Default::default() });
        let inserts = || (1..=500).filter_map(|id| events::insert(vec![event(id)]));
        store
            .db
            .write(inserts().chain([sql("INSERT INTO leader VALUES (NULL)")]).collect())
            .await
            .unwrap_err();
        store.db.write(inserts().collect()).await.unwrap();
        let last = store.events.after(400, 1000).await.unwrap();
        assert_eq!(last.len(), 100);
        assert!(last.iter().all(|found| found.status == Some(event(found.id))));
        store.events.free(Timestamp::MAX).await.unwrap();
        assert_eq!(store.events.after(0, 1000).await.unwrap().len(), 1);
    });
}

#[tokio::test]
async fn a_database_from_a_newer_hub_is_refused() {
    for database in Database::both().await {
        let newer = match database {
            Database::Sqlite(_) => "PRAGMA user_version = 9999",
            Database::Postgres(_) => "INSERT INTO migrations VALUES (9999)",
        };
        database.open().await.unwrap().write(vec![sql(newer)]).await.unwrap();
        assert!(format!("{:#}", database.open().await.err().unwrap()).contains("newer Muster"));
    }
}

#[tokio::test]
async fn names_are_sorted_by_their_bytes_and_the_last_admin_stays() {
    on_both!(store, {
        let names = ["a-b", "a.a", "a1", "a_c", "aa"].map(name);
        for person in names.iter().rev() {
            let role = if *person == names[0] { Role::Admin } else { Role::Viewer };
            store.people.enrol(None, person, role, person.as_str(), crate::clock::now()).await.unwrap();
        }
        assert_eq!(
            store.people.people().await.unwrap().into_iter().map(|person| person.name).collect::<Vec<_>>(),
            names
        );
        assert!(matches!(store.people.revoke_person(&names[0]).await, Err(StoreError::Conflict(_))));
        assert!(store.people.key_holder("aa").await.unwrap().is_some());
        store.people.revoke_person(&names[4]).await.unwrap();
        assert!(store.people.key_holder("aa").await.unwrap().is_none());
    });
}

#[tokio::test]
async fn the_end_of_a_log_adds_only_what_is_missing_and_a_freed_log_gives_up_its_blobs() {
    on_both!(store, {
        let attempt = AttemptId { job: JobId::for_request(&name("ops"), "key"), number: 1 };
        store.logs.add_log_chunk(&attempt, 0, 4, ChunkContent::Blob("logs/one".into())).await.unwrap();
        let mut rows = LastRows::default();
        rows.end_log(&attempt, 2, b"23\0\xff6".to_vec());
        rows.set_receipt(&attempt, Err("no".into()));
        store.jobs.save_last_rows(rows).await.unwrap();
        let chunks = store.logs.log_chunks(&attempt, 1, 100).await.unwrap();
        assert!(matches!(&chunks[..], [(4, 3, ChunkContent::Inline(data))] if data == b"\0\xff6"));
        assert_eq!(
            (
                store.logs.log_length(&attempt).await.unwrap(),
                store.logs.log_size(&attempt.job).await.unwrap()
            ),
            (7, 7)
        );
        assert_eq!(store.logs.log_chunk_start(&attempt, u64::MAX).await.unwrap(), 4);
        assert_eq!(store.jobs.receipt(&attempt).await.unwrap(), Some(Err("no".into())));

        store.logs.free_logs(std::slice::from_ref(&attempt.job), crate::clock::now()).await.unwrap();
        store.freed.free_blobs(&[Key("packs/two".into())], crate::clock::now()).await.unwrap();
        assert!(store.logs.log_freed_at(&attempt.job).await.unwrap().is_some());
        let discarded = store.freed.discarded_blobs().await.unwrap();
        assert_eq!(discarded.len(), 2);
        store.freed.forget_discarded(&discarded).await.unwrap();
        assert!(store.freed.discarded_blobs().await.unwrap().is_empty());
    });
}

#[tokio::test]
async fn an_audit_entry_takes_any_text_and_its_id_is_never_given_again() {
    for database in Database::both().await {
        let store = database.rows().await;
        let row = AuditRow {
            id: store.audit.next_id(),
            at: 1,
            actor: name("ops"),
            role: Role::Admin,
            through: Via::Grpc,
            api_token: None,
            action: "secret.set",
            target: "KEY'; --".into(),
            detail: "a\0b".into(),
            outcome: Outcome::Unknown,
        };
        for outcome in [Outcome::Unknown, Outcome::Denied, Outcome::Unknown] {
            store.audit.queue(&AuditRow { outcome, ..row.clone() });
            store.db.flush_deferred().await.unwrap();
        }
        store.audit.free(Timestamp::MAX).await.unwrap();
        for (action, count) in [("secret", 1), ("secre", 0)] {
            let (action, target, outcome) = (Some(action.into()), Some("KEY'".into()), Some("denied".into()));
            let filter = ListAuditRequest { action, target, outcome, ..Default::default() };
            assert_eq!(store.audit.page(&filter, 10).await.unwrap().len(), count);
        }
        assert_eq!(database.rows().await.audit.next_id(), row.id + 1);
    }
}

#[tokio::test]
async fn a_repositorys_packs_are_a_chain() {
    on_both!(store, {
        let (id, packs) = (RepositoryId::random(), [(); 3].map(|()| PackId::random()));
        store.repositories.add_repository(&id, "root:1", &name("ops")).await.unwrap();
        assert!(!has_work(&store.db).await.unwrap());
        let pack = |position: i64, id: &PackId| SharedPack { id: id.clone(), position, shallow: Vec::new() };
        for (position, own) in (1..).zip(&packs) {
            store.repositories.add_shared_pack(&id, &pack(position, own)).await.unwrap();
        }
        assert!(store.repositories.add_shared_pack(&id, &pack(3, &PackId::random())).await.is_err());
        for (after, through, expected) in [(None, 1, &packs[..2]), (Some(&packs[0]), 2, &packs[1..])] {
            let stored = store.repositories.shared_packs_after(&id, after, &packs[through]).await.unwrap();
            assert_eq!(Vec::from_iter(stored.into_iter().map(|pack| pack.blob)), expected);
        }
        assert_eq!(store.repositories.find_repository("root:1", &name("ops")).await.unwrap(), Some(id));
        assert!(has_work(&store.db).await.unwrap());
    });
}

#[tokio::test]
async fn a_lease_is_one_hubs_until_it_resigns() {
    let Some(url) = test_servers::postgres_url().await else { return };
    let try_to_lead = async || {
        let candidate = Candidate::connect(&Postgres::at(&url, &[]).unwrap()).await.unwrap();
        candidate.take_over(LONG).await.unwrap()
    };
    let (one, other) = tokio::join!(try_to_lead(), try_to_lead());
    let [(store, leader_lease)] =
        <[_; 1]>::try_from(one.into_iter().chain(other).collect::<Vec<_>>()).ok().unwrap();
    store.check_leading().unwrap();
    leader_lease.resign().await.unwrap();
    assert!(store.check_leading().is_err() && Policy::new(store).save_ceiling(None).await.is_err());
    assert!(try_to_lead().await.is_some());
}

#[tokio::test]
async fn a_leader_that_hangs_in_a_transaction_holds_up_no_takeover() {
    let Some(url) = test_servers::postgres_url().await else { return };
    let old = Postgres::at(&url, &[]).unwrap();
    let _leading = Candidate::connect(&old).await.unwrap().take_over(LONG).await.unwrap();
    let hanging = old.session().await.unwrap();
    hanging
        .batch_execute("BEGIN; SELECT 1 FROM leader FOR SHARE; INSERT INTO ceiling VALUES ('[]')")
        .await
        .unwrap();
    let new = Database::Postgres(url).open().await.unwrap();
    assert!(hanging.batch_execute("COMMIT").await.is_err());
    assert!(Policy::new(new).current().await.unwrap().ceiling.is_none());
}

#[tokio::test]
async fn both_databases_have_the_same_columns() {
    let [sqlite, postgres] = &Database::both().await[..] else { return };
    let columns = async |database: &Database, query: &'static str| {
        let store = database.rows().await;
        let mut found = store.db.all(sql(query), |row| row.get::<String>(0)).await.unwrap();
        found.sort();
        found
    };
    let of_sqlite = "SELECT t.name || '.' || c.name FROM sqlite_schema t, pragma_table_info(t.name) c";
    let of_postgres = "SELECT table_name || '.' || column_name FROM information_schema.columns
        WHERE table_schema = 'public' AND table_name NOT IN ('lease', 'hub_addresses', 'accord', 'migrations')";
    assert_eq!(columns(sqlite, of_sqlite).await, columns(postgres, of_postgres).await);
}
