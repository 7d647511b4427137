//! Times jobs over gRPC, on the hub that `MUSTER_HOME` is logged in to. It prints a JSON list of seconds.

use anyhow::{Context, Result, ensure};
use clap::Parser;
use muster_common::base::files::StateFile;
use muster_common::base::home::Home;
use muster_common::base::{ids, wire};
use muster_common::client::connect;
use muster_common::client::credentials::Credentials;
use muster_common::config::job_file::Options;
use muster_common::job::log::LogStream;
use muster_proto::v1::jobs_client::JobsClient;
use muster_proto::v1::{JobRequest, JobSpec, ReadLogRequest, SubmitRequest};
use std::io::Write;
use std::time::{Duration, Instant, SystemTime};

type Jobs = JobsClient<tonic::transport::Channel>;

#[derive(Parser)]
struct Args {
    /// `start`: from each submit to the job's first instruction. `burst`: from the first submit to the last end
    #[arg(value_parser = ["start", "burst"])]
    measure: String,
    isolation: String,
    count: usize,
}

fn main() -> Result<()> {
    let Args { measure, isolation, count } = Args::parse();
    let login =
        Credentials::load(&Home::from_environment()?.login_file())?.context("no hub is configured")?;
    let seconds = tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let mut jobs = JobsClient::new(connect::authenticated(&login)?);
        match measure.as_str() {
            "start" => starts(&mut jobs, spec(&isolation, &["/bin/date", "+%s%N"])?, count).await,
            _ => {
                burst(&mut jobs, spec(&isolation, &["/bin/true"])?, count).await.map(|seconds| vec![seconds])
            }
        }
    })?;
    Ok(writeln!(std::io::stdout(), "{seconds:?}")?)
}

fn spec(isolation: &str, command: &[&str]) -> Result<JobSpec> {
    let (isolation, command) = (Some(wire::word(isolation, "isolation")?), wire::strings(command));
    let options = Options { isolation, command, no_repo: true, ..Options::default() };
    Ok(options.specs()?.pop().context("there is no job")?.into())
}

async fn submit(jobs: &mut Jobs, spec: &JobSpec) -> Result<String> {
    let request = SubmitRequest { spec: Some(spec.clone()), request_key: ids::random_id(), queue: false };
    Ok(jobs.submit(request).await?.into_inner().id)
}

async fn await_success(jobs: &mut Jobs, id: &str) -> Result<()> {
    let (mut changes, mut state) =
        (jobs.watch(JobRequest { id: id.to_owned() }).await?.into_inner(), String::new());
    while let Some(job) = changes.message().await? {
        state = job.state;
    }
    ensure!(state == "succeeded", "job {id} is {state}");
    Ok(())
}

/// One more job goes first, which opens the connection.
async fn starts(jobs: &mut Jobs, spec: JobSpec, count: usize) -> Result<Vec<f64>> {
    let (mut pauses, mut seconds) = (fastrand::Rng::with_seed(0), Vec::new());
    for _ in 0..=count {
        tokio::time::sleep(Duration::from_millis(pauses.u64(50..650))).await;
        let submitted = SystemTime::UNIX_EPOCH.elapsed()?;
        let id = submit(jobs, &spec).await?;
        await_success(jobs, &id).await?;
        let mut log = jobs.read_log(ReadLogRequest { id, ..Default::default() }).await?.into_inner();
        let mut stamp = Vec::new();
        while let Some(chunk) = log.message().await? {
            let output = chunk.frames.into_iter().filter(|frame| frame.stream() == LogStream::Stdout);
            stamp.extend(output.flat_map(|frame| frame.data));
        }
        let started = Duration::from_nanos(String::from_utf8(stamp)?.trim().parse()?);
        seconds.push(started.checked_sub(submitted).context("the clock was set back")?.as_secs_f64());
    }
    Ok(seconds.split_off(1))
}

async fn burst(jobs: &mut Jobs, spec: JobSpec, count: usize) -> Result<f64> {
    let (began, mut ids) = (Instant::now(), Vec::new());
    for _ in 0..count {
        ids.push(submit(jobs, &spec).await?);
    }
    for id in ids {
        await_success(jobs, &id).await?;
    }
    Ok(began.elapsed().as_secs_f64())
}
