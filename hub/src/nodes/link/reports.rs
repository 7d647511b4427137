//! What a node reports of an attempt: its log, progress and traffic as it runs, and all that comes with its end.

use super::{NodeLinks, checkpoints};
use crate::access::{Actor, Items};
use crate::fleet::rows::outcomes::{EgressRow, LastRows};
use crate::fleet::{JobRecord, Late};
use crate::nodes::link::receipts::ReceiptCheck;
use bytes::Bytes;
use muster_common::base::ids::{AttemptId, PackId};
use muster_common::base::wire::{self};
use muster_common::job::progress::Progress;
use muster_common::job::report::{Report, Work};
use muster_common::job::spec::{Source, SourceManifest, StepKind};
use muster_common::job::{Warning, WarningKind, log};
use muster_common::{Error, network, require};
use muster_proto::v1 as proto;
use tempfile::TempPath;
use tokio_stream::StreamExt;

pub(crate) fn frames(frames: Bytes) -> Result<Bytes, Error> {
    require!(frames.len() <= log::MAX_CHUNK, "a log chunk holds at most {} bytes", log::MAX_CHUNK);
    require!(log::whole_length(&frames) == frames.len(), "the log chunk is not made of whole frames");
    Ok(frames)
}

pub(crate) fn progress(request: proto::ReportProgressRequest) -> Result<Progress, Error> {
    let mut progress = wire::required(request.progress, "progress")?;
    // A node whose clock is off must not be parked for longer, or for less.
    if let (Some(until), Some(sent_at)) = (&mut progress.parked_until, request.sent_at) {
        let skew = crate::clock::now().as_millisecond().saturating_sub(sent_at);
        *until = until.saturating_add(if skew.unsigned_abs() > 5000 { skew } else { 0 });
    }
    progress.try_into()
}

pub(crate) fn egress(request: proto::ReportEgressRequest) -> Result<EgressRow, Error> {
    require!(request.contacts.len() <= 4 * network::MAX_CONTACTS, "the report has too many contacts");
    require!(request.questions.len() <= network::MAX_QUESTIONS, "the report has too many questions");
    Ok(EgressRow {
        added_rules: request.added_rules,
        contacts: wire::convert_all(request.contacts)?,
        questions: wire::convert_all(request.questions)?,
    })
}

/// For the parts of a final report that are not worth the job's result.
fn if_readable<T>(attempt: &AttemptId, part: Option<Result<T, Error>>) -> Option<T> {
    part?.inspect_err(|why| tracing::warn!(%attempt, "a part of the final report is left out: {why}")).ok()
}

impl NodeLinks {
    /// Ends an attempt. Unless it has a pack or a long log, all that it leaves is saved in that one write.
    pub(crate) async fn take_report(
        &self,
        node: &Actor,
        mut messages: Items<proto::FinishRequest>,
    ) -> Result<(), Error> {
        let first = messages.try_next().await?.unwrap_or_default();
        let mut report = wire::required(first.report, "report")?;
        let (statement, signature) =
            (std::mem::take(&mut report.statement), std::mem::take(&mut report.signature));
        let resume_point = report.standing.take();
        let mut report = Report::try_from(report)?;
        let attempt = report.attempt.clone();
        let (record, is_late) = self.attempt_awaiting_report(&node.name, &attempt).await?;

        let mut rows = LastRows::default();
        let log_length = self.end_log(&attempt, first.log.unwrap_or_default(), &mut rows).await?;
        let progress = if_readable(&attempt, first.progress.map(progress));
        if let Some(row) = if_readable(&attempt, first.egress.map(egress)) {
            rows.set_egress(&attempt, &row)?;
        }
        let mut result = None;
        if !report.work.is_empty() {
            let rest = messages.map(|message| Ok(message?.data));
            let limit = self.repositories.result_limit();
            let take = async {
                let source = wire::required(record.job.spec.source.as_ref(), "repository for its result")?;
                let file = self.repositories.receive_within(limit, first.size, first.data, rest).await?;
                self.take_work(&record, source, file, &mut report.work, is_late).await
            };
            // Thousands of reports may wait for one write, and none should keep room for this meanwhile.
            result = Some(Box::pin(take).await?);
        }
        if !statement.is_empty() && !is_late {
            // A receipt that cannot be vouched for costs the job its receipt, and not its result.
            let witness = ReceiptCheck { record: &record, report: &report, key: &node.key, log_length };
            let countersigned = witness.countersign(&self.authority, &statement, &signature);
            rows.set_receipt(&attempt, countersigned.map_err(|error| format!("{error:#}")));
        }

        let (name, usage) = (node.name.clone(), progress.as_ref().map(Progress::usage));
        let late = Late::Report(report.work.clone(), result.clone().map(|(pack, _)| pack));
        let resume_point = resume_point.and_then(|json| checkpoints::resume_point(&record, &json).ok());
        let ended = self.fleet.end_attempt(rows, move |fleet, now| {
            if let Some(progress) = progress {
                fleet.report_progress(&name, &report.attempt, progress, now);
            }
            match resume_point {
                Some(resume_point) => fleet.finish_with_tree(&name, report, result, resume_point, now),
                None => fleet.finish(&name, report, result, now),
            }
        });
        if let Err(rows) = ended.await? {
            self.store.save_last_rows(rows).await?;
            for late in usage.map(Late::Usage).into_iter().chain([late]) {
                Box::pin(self.take_late(&node.name, &attempt, late)).await?;
            }
        }
        Ok(())
    }

    /// Stores the pack, and adds to `work` what the hub finds in it. Returns it with the shared objects that it builds on.
    async fn take_work(
        &self,
        record: &JobRecord,
        source: &Source,
        file: TempPath,
        work: &mut Work,
        is_late: bool,
    ) -> Result<(PackId, SourceManifest), Error> {
        let inherited = record.job.inherited.as_ref().map(|inherited| &inherited.pack);
        let (pack, mut objects) = self.repositories.add_result(source, file, work, inherited).await?;
        let (spec, packs) = (&record.job.spec, [record.packs(), vec![pack.clone()]].concat());
        let is_judged = spec.steps.iter().any(|step| step.agent.is_some() || step.kind == StepKind::Check)
            || spec.publish.is_some();
        if let Some((base, commit)) = record.job.base().zip(work.commit.as_ref()).filter(|_| !is_late) {
            // A follow-up may have rewritten the commit that it started from.
            if inherited.is_some() && !objects.has(base).await? {
                objects = self.repositories.job_objects(source, &packs).await?;
            }
            // A change that cannot be measured costs the job only that figure.
            work.size = objects.clone().size_of_change(base.clone(), commit.clone()).await.ok().flatten();
            // A branch's whole change counts, unless the hub has merged other people's commits into it.
            let base = if record.has_merges { base } else { source.base() };
            let edits = if is_judged { objects.edited_checks(spec, base, commit).await? } else { Vec::new() };
            let warning = |(_, what)| Warning::new(WarningKind::ChecksEdited, format!("it {what}"));
            work.warnings.extend(edits.into_iter().take(10).map(warning));
        }
        Ok((pack, self.repositories.manifest(source).await?))
    }

    /// Returns the length of the whole log.
    async fn end_log(
        &self,
        attempt: &AttemptId,
        end: proto::AppendLogRequest,
        rows: &mut LastRows,
    ) -> Result<u64, Error> {
        let length = self.logs.end(attempt, end.offset, frames(end.frames)?, rows).await?;
        if length < end.offset {
            return Err(Error::out_of_range(format!(
                "the hub has only {length} bytes of the log of attempt {attempt}"
            ))
            .hint("send the rest first"));
        }
        Ok(length)
    }
}
