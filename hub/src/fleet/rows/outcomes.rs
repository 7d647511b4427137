//! Rows about what an attempt did: the hosts that it tried, and its receipt.

use super::JobStore;
use crate::storage::db::engine::{Statement, Value, sql};
use crate::storage::db::{StoreResult, timestamp};
use jiff::Timestamp;
use muster_common::base::ids::{AttemptId, JobId};
use muster_common::base::wire;
use muster_common::job::report::Work;
use muster_common::network::{Contact, Question, Verdict};

/// What an attempt leaves behind, to be saved in the write that ends it.
#[derive(Default)]
pub(crate) struct LastRows(pub(crate) Vec<Statement>);

/// What a node has told of an attempt's traffic.
pub(crate) struct EgressRow {
    /// How many are in effect.
    pub added_rules: u32,
    pub contacts: Vec<Contact>,
    pub questions: Vec<Question>,
}

fn upsert_egress(attempt: &AttemptId, row: &EgressRow) -> StoreResult<Statement> {
    let upsert = sql("INSERT INTO egress (job, attempt, added_rules, contacts, questions, has_denials)
        VALUES ($1, $2, $3, $4, $5, $6)
         ON CONFLICT (job, attempt) DO UPDATE
         SET added_rules = excluded.added_rules, contacts = excluded.contacts, questions = excluded.questions,
        has_denials = excluded.has_denials");
    let upsert = upsert.text(&attempt.job).integer(attempt.number).integer(row.added_rules);
    let upsert =
        upsert.text(serde_json::to_string(&row.contacts)?).text(serde_json::to_string(&row.questions)?);
    Ok(upsert.value(Value::Boolean(row.contacts.iter().any(|contact| contact.verdict == Verdict::Denied))))
}

impl LastRows {
    pub(crate) fn set_egress(&mut self, attempt: &AttemptId, row: &EgressRow) -> StoreResult<()> {
        upsert_egress(attempt, row).map(|upsert| self.0.push(upsert))
    }

    /// The envelope, or why there is none.
    pub(crate) fn set_receipt(&mut self, attempt: &AttemptId, receipt: Result<String, String>) {
        let upsert = sql("INSERT INTO receipts (job, attempt, envelope, refusal) VALUES ($1, $2, $3, $4)
             ON CONFLICT (job, attempt) DO UPDATE SET envelope = excluded.envelope, refusal = excluded.refusal");
        let (upsert, refusal) =
            (upsert.text(&attempt.job).integer(attempt.number), receipt.as_ref().err().cloned());
        self.0.push(upsert.value(Value::Text(receipt.ok())).value(Value::Text(refusal)));
    }
}

impl JobStore {
    pub(crate) async fn set_egress(&self, attempt: &AttemptId, row: &EgressRow) -> StoreResult<()> {
        self.db.write(vec![upsert_egress(attempt, row)?]).await
    }

    /// For an attempt that was given up before it reported, so that no write ends it.
    pub(crate) async fn save_last_rows(&self, rows: LastRows) -> StoreResult<()> {
        if rows.0.is_empty() { Ok(()) } else { self.db.write(rows.0).await }
    }

    /// How many added rules are in effect, the contacts, and the questions.
    pub(crate) async fn egress(
        &self,
        attempt: &AttemptId,
    ) -> StoreResult<(u32, Vec<Contact>, Vec<Question>)> {
        let query =
            sql("SELECT added_rules, contacts, questions FROM egress WHERE job = $1 AND attempt = $2");
        let query = query.text(&attempt.job).integer(attempt.number);
        Ok(self
            .db
            .one(query, |row| Ok((row.number(0)?, row.json(1)?, row.json(2)?)))
            .await?
            .unwrap_or_default())
    }

    pub(crate) async fn receipt(&self, attempt: &AttemptId) -> StoreResult<Option<Result<String, String>>> {
        let query =
            sql("SELECT envelope, COALESCE(refusal, '') FROM receipts WHERE job = $1 AND attempt = $2");
        let query = query.text(&attempt.job).integer(attempt.number);
        self.db.one(query, |row| Ok(row.get::<Option<String>>(0)?.ok_or(row.get(1)?))).await
    }
}

fn commits(work: &Work) -> String {
    wire::strings(work.tips()).join(" ")
}

impl JobStore {
    /// All of `work` is somewhere else as well.
    pub(crate) async fn mark_collected(&self, job: &JobId, work: &Work, now: Timestamp) -> StoreResult<()> {
        let upsert = sql("INSERT INTO collected (job, commits, at) VALUES ($1, $2, $3)
             ON CONFLICT (job) DO UPDATE SET commits = excluded.commits, at = excluded.at");
        self.db.write(vec![upsert.text(job).text(commits(work)).integer(now.as_millisecond())]).await
    }

    /// `None` too if the job has gained work since.
    pub(crate) async fn collected_at(&self, job: &JobId, work: &Work) -> StoreResult<Option<Timestamp>> {
        let query = sql("SELECT at FROM collected WHERE job = $1 AND commits = $2");
        self.db.one(query.text(job).text(commits(work)), |row| timestamp(row.get(0)?)).await
    }
}
